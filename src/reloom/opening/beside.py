"""Weights in files beside a checkpoint, which its trainer's own code loads and transformers does not."""

import re

from reloom.errors import ReloomError, StorageError, some
from reloom.layouts.weight_files import read_weights_file
from reloom.model.ledger import Ledger
from reloom.model.remarks import Difference
from reloom.model.source import Source
from reloom.tensor.dtypes import FLOATS

UNREAD_WEIGHTS = Difference(
    "unread-weights",
    "A file beside the source holds further weights, such as a reward head, that the output would lack.",
    "Name the file with `--drop` if the model is whole without it.",
)

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
_A_PART = re.compile(r"(?i).*(head|projector|non_lora|tower).*|vit\..*")
# These are the same model in another form or at another step, or the state of its training.
_NO_PART = re.compile(
    r"((adapter_|pytorch_|openvino_|tf_)?model|consolidated)(_fsdp)?([._-](b?f(p|loat)?(16|32)|[0-9]+|of))*\.\w+"
    r"|(openvino|ggml|rng_state|random_states|train\w*_(args|state)|sampler|custom_checkpoint|ema[._]|\.).*"
    r"|.*(optim|schedul|scaler|dataloader|_states|epoch|step|checkpoint).*"
)


def judge_files_beside(source: Source, ledger: Ledger) -> None:
    """Only transformers' and peft's folders are known well enough for any other file of weights to stand out."""
    folder, is_known = source.root, source.layout in ("hf", "peft") and source.path.is_dir()
    for name in (name for name in folder.names() if name.endswith(_WEIGHTS)):
        is_suspect = not _NO_PART.fullmatch(name) and (is_known or _A_PART.fullmatch(name))
        if not is_suspect or (file := folder / name) in source.files or not file.is_file():
            continue
        try:
            found = read_weights_file(file, Ledger())
        except StorageError:
            raise
        except ReloomError:  # It holds something other than tensors.
            continue
        if (weights := [key for key, tensor in found.items() if tensor.dtype in FLOATS]) and ledger.admits(
            name
        ):
            ledger.remarks.differ(
                UNREAD_WEIGHTS,
                f"{name} lies beside the model and holds {some(weights, 3)}, which the output would lack. "
                f"If the model is whole without it, give --drop {name}.",
            )
