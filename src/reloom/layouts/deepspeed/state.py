"""A module's whole state dict, from the files that DeepSpeed's engine or a training script saved."""

from typing import Any, NamedTuple

from reloom.containers.safetensors import is_safetensors, read_safetensors
from reloom.containers.torch_file import TorchFile, flatten, read_torch_file, require_backed
from reloom.errors import ReloomError
from reloom.layouts.deepspeed.folders import IDENTITY, is_universal, refuse_parallel, tag_files
from reloom.layouts.deepspeed.optimizer import is_by_head, with_progress
from reloom.layouts.deepspeed.partitions import frozen_parameters, read_masters
from reloom.layouts.deepspeed.universal_reading import read_universal
from reloom.layouts.one_save import require_own_name
from reloom.layouts.optimizers.masters import Rounds
from reloom.layouts.optimizers.records import no_state
from reloom.model.ledger import Ledger
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor

_STATE_KEYS = ("module", "model_state_dict", "state_dict", "model")
_DESCRIBES_WEIGHTS = (
    "buffer_names",
    "param_shapes",
    "shared_params",
    "frozen_param_shapes",
    "frozen_param_fragments",
)


class Engine(NamedTuple):
    valueless: list[str]  # Stage 3 saved no values for these parameters.
    training: Training | None = None
    is_by_head: bool | None = None  # Its Muon takes the attention's projections so.


def add_bare_file(file: Location, ledger: Ledger) -> None:
    ledger.remarks.facts["weights"] = file.name
    if is_safetensors(file):
        ledger.add(read_safetensors(file).tensors)
        return
    saved = read_torch_file(file)
    module = _module(file, saved, ledger)
    ledger.thorough_checks += saved.checksums(of=module.values())
    ledger.add(module)


def add_engine_state(tag: Location, optimizer: bool, ledger: Ledger) -> Engine:
    files = tag_files(tag)
    file, saved = files.models[0], read_torch_file(files.models[0])
    header = saved.content
    if not isinstance(header, dict) or not isinstance(header.get("module"), dict):
        raise ReloomError(f"{file} has no state dict under 'module', where DeepSpeed's engine puts it.")
    _require_data_parallel(file, header)
    module, is_stage_3 = _module(file, saved, ledger), file.name.startswith("zero")
    ledger.remarks.facts["checkpoint"] = tag.name

    whole: dict[str, Tensor] = {}
    training = None
    if is_universal(tag):
        whole, training = read_universal(tag, header, file, optimizer, ledger)
    elif files.optimizers:
        whole, training = read_masters(files.optimizers, header, file, optimizer, ledger)
        if is_stage_3 != (ledger.remarks.facts["stage"] == 3):
            raise ReloomError(
                f"{tag} mixes two saves: {file.name} is not of stage {ledger.remarks.facts['stage']}.",
                code="damaged",
            )
    elif is_stage_3:
        raise ReloomError(f"{tag} has no *_optim_states.pt files, which in stage 3 hold the weights.")
    elif header.get("param_shapes"):
        ledger.remarks.note(
            f"{tag.name} has no *_optim_states.pt files, which hold the float32 master weights. "
            "The weights that the run computed with are read."
        )
    if optimizer:
        if training is None:
            raise no_state(tag, "it has no ZeRO partitions, and reloom reads no other state of DeepSpeed's")
        training = with_progress(training, header, file)
        ledger.remarks.dropped.pop("lr_scheduler", None)
    if is_stage_3:
        require_own_name(file, saved, IDENTITY)
        whole |= frozen_parameters(files.models, saved, len(files.optimizers or files.models), ledger)
    aliases = _aliases(file, header, module, whole)
    require_backed(aliases.values(), file, sum(tensor.nbytes for tensor in whole.values()))
    whole |= aliases

    for name, tensor in whole.items():
        if name in module and module[name].size and module[name].shape != tensor.shape:
            raise ReloomError(
                f"{file} gives {name} two shapes: {list(module[name].shape)} and {list(tensor.shape)}."
            )
        if name in module and module[name].size and module[name].dtype in FLOATS and name not in aliases:
            ledger.checks.append(Rounds(tensor, module[name], False, f"{tag}: {name}"))
    listed = header.get("buffer_names")
    buffers = {name for name in listed if type(name) is str} if isinstance(listed, list) else set()
    rest = {name: tensor for name, tensor in module.items() if name not in whole}
    valueless = [name for name, tensor in rest.items() if is_stage_3 and tensor.shape == (0,)]
    valueless = [name for name in valueless if name not in buffers]
    ledger.thorough_checks += saved.checksums(of=rest.values())
    absent = set(valueless)
    ledger.add({name: tensor for name, tensor in (module | whole).items() if name not in absent})
    return Engine(list(filter(ledger.admits, valueless)), training, is_by_head(header))


def _module(file: Location, saved: TorchFile, ledger: Ledger) -> dict[str, Tensor]:
    """Gives the weights. Whatever else is stored beside them is dropped by name."""
    content = saved.content
    keys = [key for key in _STATE_KEYS if isinstance(content, dict) and isinstance(content.get(key), dict)]
    if keys:
        for key, value in content.items():
            is_plain = value is None or isinstance(value, int | float | str) or value in ([], {})
            if key not in (keys[0], *_DESCRIBES_WEIGHTS) and not is_plain:
                ledger.drop(str(key), f"training state stored beside {keys[0]!r}")
        content = content[keys[0]]
    return flatten(content, file, skip=lambda name: name.endswith("_extra_state"))


def _require_data_parallel(file: Location, header: dict[Any, Any]) -> None:
    """This is for a folder from which the files of the other ranks are missing, or that has none by design."""
    if header.get("mp_world_size", 1) != 1:
        refuse_parallel("tensor", file.parent, "its mp_world_size is not 1")
    for key in ("num_experts", "ds_autoep_layers", "autoep_layers"):
        if header.get(key):
            refuse_parallel("expert", file.parent, f"it records {key}")


def _aliases(
    file: Location, header: dict[Any, Any], module: dict[str, Tensor], whole: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Gives the other names of tied parameters, with the values that were stored under one."""
    shared = header.get("shared_params") or {}
    if not isinstance(shared, dict) or not all(type(name) is str for pair in shared.items() for name in pair):
        raise ReloomError(
            f"{file} is damaged: shared_params is not a map from names to names.", code="damaged"
        )
    # Old files have no such map, but outside stage 3 tied entries of the module are views of the same bytes.
    by_view = {tensor: name for name, tensor in module.items() if name in whole and tensor.size}
    shared = {name: by_view[tensor] for name, tensor in module.items() if tensor in by_view} | shared
    return {alias: whole[name] for alias, name in shared.items() if name in whole and alias not in whole}
