"""One layer's parameters in a `.pdparams` file."""

import os
import tempfile
from pathlib import Path

from torch import Tensor

from reloom.containers.pdparams import pdparams_parts, read_pdparams
from reloom.errors import ReloomError, some
from reloom.expert_choice.arguments import Weights, check_shapes
from reloom.kernels.arrays import from_torch, to_torch
from reloom.publish.jobs import plan_jobs
from reloom.storage.location import Location
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.output import OutputFile


def read_layer(path: str | os.PathLike[str], prefix: str | None) -> dict[str, Tensor]:
    """Without a prefix, the file must hold the layer and nothing else."""
    file = Location.of(path)
    stored, start = read_pdparams(file), _dotted(prefix or "")
    if start + "bmm_weight0" not in stored:
        prefixes = [name.removesuffix("bmm_weight0") for name in stored if name.endswith("bmm_weight0")]
        choices = some(repr(found.removesuffix(".")) for found in prefixes)
        remedy = f"Set prefix to one of {choices}." if prefixes else "It holds no FusedEcMoe layer."
        raise ReloomError(f"{file} has no {start}bmm_weight0. {remedy}")
    own = {name: stored.pop(start + name) for name in Weights._fields if start + name in stored}
    if stored and prefix is None:
        raise ReloomError(
            f"{file} also holds {some(map(repr, stored))}. Set prefix='' to read the layer alone."
        )
    has_bias = "bmm_bias0" in own or "bmm_bias1" in own
    for name in Weights._fields:
        if name not in own and (has_bias or "weight" in name):
            raise ReloomError(f"{file} has no {start}{name}.")
        if name in own and own[name].dtype not in FLOATS:
            raise ReloomError(
                f"{file}: {start}{name} holds {own[name].dtype.name}, not floating-point numbers."
            )
    try:
        check_shapes({name: tensor.shape for name, tensor in own.items()})
    except ReloomError as error:
        raise ReloomError(f"{file}: {start}{error}") from None
    return {name: to_torch(tensor) for name, tensor in own.items()}


def write_layer(path: str | os.PathLike[str], prefix: str, weights: Weights) -> None:
    """The file is written beside `path` and then renamed, so that a failure leaves an older file as it was."""
    tensors = {
        _dotted(prefix) + name: from_torch(t) for name, t in weights._asdict().items() if t is not None
    }
    target = Path(path).expanduser()
    jobs = plan_jobs([OutputFile(target.name, pdparams_parts(tensors))])
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".reloom-partial-", dir=target.parent) as folder:
            with open(partial := Path(folder, "layer"), "wb") as file:
                for job in jobs:
                    file.writelines(job.blocks({}))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    except OSError as error:
        raise ReloomError(f"{target} cannot be written: {error.strerror}.") from error


def _dotted(prefix: str) -> str:
    return prefix.removesuffix(".") + "." if prefix else ""
