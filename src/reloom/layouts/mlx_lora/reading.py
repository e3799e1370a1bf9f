"""Gives an adapter of mlx-lm peft's names and form."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from reloom.containers.text import read_json
from reloom.errors import ReloomError, some
from reloom.families.request import GUESSED_SETTING, Request
from reloom.layouts.base import Adapter
from reloom.layouts.mlx_lora.folders import WEIGHTS, weights_file
from reloom.layouts.mlx_lora.names import ADAPTED_TYPES, MODEL_TYPES, Modules, modules_of
from reloom.layouts.peft.by_role import adapter_of, tabled
from reloom.layouts.peft.factors import Factors, alpha_for
from reloom.layouts.peft.reading import ADAPTER_CONFIG
from reloom.layouts.peft.targets import EMBEDDING, Targets
from reloom.layouts.weight_files import read_weights_file
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger
from reloom.model.lora import AdapterConfig, Lora, Update, Whole
from reloom.model.model import Model
from reloom.model.remarks import Difference
from reloom.model.tokens import mapping
from reloom.storage.location import Location
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor

MLX_MATRICES = Difference(
    "mlx-matrices",
    "mlx-lm rescales some models' matrices as it loads them, as Falcon-H1's, and reloom does not know this model type.",
    "Accept it if `sanitize` of mlx-lm's model leaves the adapted matrices as they are stored.",
)

_PARTS = {"lora": ("lora_a", "lora_b"), "dora": ("lora_a", "lora_b", "m")}
_ALPHA = "lora_alpha"


def read(path: Location, request: Request, ledger: Ledger) -> Adapter:
    file = weights_file(path)
    if not file.is_file():
        raise ReloomError(f"{file} is missing. Name one of the numbered saves, or give --iterations.")
    keys = read_json(file.parent / ADAPTER_CONFIG)
    ledger.add(read_weights_file(file, ledger))
    tensors = {name: ledger.take(name) for name in list(ledger.tensors)}
    if (odd := [name for name, tensor in tensors.items() if tensor.dtype not in FLOATS]) or not tensors:
        raise ReloomError(f"{file} must hold floats, and holds {some(odd) if tensors else 'nothing'}.")
    if file.name != WEIGHTS:
        ledger.remarks.facts["checkpoint"] = file.name.removesuffix(".safetensors")
    if keys.get("fine_tune_type") == "full":
        if request.unmerged:
            raise ReloomError(
                f"{file} holds whole layers and no LoRA, so it can only be merged, as with --to hf."
            )
        return Adapter(on=partial(_whole_layers, tensors), needs_base=True, recorded_base=keys.get("model"))
    if (
        "lora_layers" in keys
        and "alpha" in mapping(keys.get("lora_parameters"))
        and _ALPHA not in request.overrides
    ):
        ledger.remarks.differ(
            GUESSED_SETTING,
            "This config is of an early mlx-lm, and has an alpha beside its scale. Assuming that the scale alone "
            f"counts, as it does now; --set {_ALPHA}=N, the run's whole scale times its rank, settles it.",
        )

    def on(base: Model | None) -> Lora:
        assert base
        if (model_type := base.config.get("model_type")) not in ADAPTED_TYPES or not base.structure:
            ledger.remarks.differ(
                MLX_MATRICES,
                f"reloom does not know that mlx-lm holds the matrices of this {model_type} as they are stored.",
            )
        return as_peft(tensors, keys, request.overrides, base)

    return Adapter(on=on, needs_base=True, recorded_base=keys.get("model"), own_keys=(_ALPHA,))


def as_peft(tensors: Mapping[str, Tensor], keys: Config, overrides: Config, base: Model) -> Lora:
    """mlx-lm adds `scale * (x @ a) @ b`, but holds a stack of experts' factors as peft holds a matrix's."""
    own, kind = mapping(keys.get("lora_parameters")), setting(keys, "fine_tune_type", str, "lora")
    if kind not in _PARTS:
        raise ReloomError(
            f"The adapter of MLX has the fine_tune_type {kind:.40}, which reloom does not know."
        )
    rank = setting(own, "rank", int)
    alpha = setting(overrides, _ALPHA, float, alpha_for(setting(own, "scale", float), rank))
    stated = {
        "r": rank,
        _ALPHA: alpha,
        "base_model_name_or_path": keys.get("model"),
        "use_dora": kind == "dora",
    }
    modules = (
        ADAPTED_TYPES.get(str(base.config.get("model_type")), Modules()) if base.structure else Modules()
    )
    updates: list[Update] = []
    by_role: dict[str, Factors] = {}
    for module, (a, b, *lengths) in _by_module(tensors, _PARTS[kind]).items():
        origins = tuple(f"{module}.{part}" for part in _PARTS[kind])
        if len(a.shape) == 3:
            modules_of(base, ADAPTED_TYPES, "the experts")
        if roles := modules.roles(module, base):
            pairs = (
                zip(a.unstack(), b.unstack(), strict=True)
                if len(a.shape) == 3
                else [(a.transpose(), b.transpose())]
            )
            found = [Factors(down, up, alpha / rank, origins, *lengths) for down, up in pairs]
            by_role |= _fitting(roles, found, rank, base)
        else:
            updates.append(_update(module, a, b, lengths, origins))
    lora = _as_in_memory(Lora(AdapterConfig.stating(**stated), updates, {}), base)
    stated["target_modules"] = [update.module for update in lora.updates]
    if not by_role:
        return replace(lora, config=AdapterConfig.stating(**stated))
    mixture = adapter_of(by_role, {}, base, {})
    names = mixture.config.keys["target_parameters"]
    stated |= {key: mixture.config.keys[key] for key in ("target_parameters", "peft_version")}
    ranks = {name: mixture.config.rank(name) for name in names if mixture.config.rank(name) != rank}
    stated |= {
        "rank_pattern": ranks,
        "alpha_pattern": {name: alpha * own / rank for name, own in ranks.items()},
    }
    return Lora(AdapterConfig.stating(**stated), [*lora.updates, *mixture.updates], {})


def _by_module(tensors: Mapping[str, Tensor], parts: tuple[str, ...]) -> dict[str, list[Tensor]]:
    if spare := [name for name in tensors if name.rpartition(".")[2] not in parts]:
        raise ReloomError(
            f"The adapter of MLX holds {some(spare)}, which its fine_tune_type does not call for."
        )
    modules = dict.fromkeys(name.rpartition(".")[0] for name in tensors)
    if lacking := [
        f"{module}.{part}" for module in modules for part in parts if f"{module}.{part}" not in tensors
    ]:
        raise ReloomError(f"The adapter of MLX lacks {some(lacking)}.", code="damaged")
    found = {module: [tensors[f"{module}.{part}"] for part in parts] for module in modules}
    for module, (a, b, *_) in found.items():
        if (
            len(a.shape) not in (2, 3)
            or len(a.shape) != len(b.shape)
            or a.shape[:-2] != b.shape[:-2]
            or not a.size
        ):
            raise ReloomError(
                f"The factors of {module} are {list(a.shape)} and {list(b.shape)}.", code="damaged"
            )
    return found


def _fitting(roles: list[str], found: list[Factors], rank: int, base: Model) -> dict[str, Factors]:
    slot, first = tabled(base)[0].slots.get(f"{roles[0]}.weight"), found[0]
    shapes = (first.up.shape, first.down.shape)
    if not slot or len(found) != len(roles) or shapes != ((slot.shape[0], rank), (rank, slot.shape[1])):
        raise ReloomError(
            f"The adapter does not fit its base: {first.origins[0]} is not of rank {rank} for its {roles[0]}. "
            "Name the model that it was trained from with --base."
        )
    return {f"{role}.weight": factors for role, factors in zip(roles, found, strict=True)}


def _update(module: str, a: Tensor, b: Tensor, lengths: list[Tensor], origins: tuple[str, ...]) -> Update:
    if len(a.shape) == 3:
        raise ReloomError(f"The adapter does not fit its base, which has no stack of experts {module}.")
    kind = "embedding_" if EMBEDDING.fullmatch(f"{module}.weight") else ""
    if kind and lengths:
        raise ReloomError(
            f"MLX's DoRA on {module} has a magnitude for each token, and peft's for each column. "
            "Merge this one with `mlx_lm.fuse`."
        )
    parts = {f"{kind}A": a.transpose(), f"{kind}B": b.transpose()}
    parts |= {"magnitude_vector": lengths[0]} if lengths else {}
    return Update(module, 0, parts, dict(zip(parts, origins, strict=True)))


def _as_in_memory(lora: Lora, base: Model) -> Lora:
    """Gives each module the name that peft seeks. mlx-lm's adapter on a tied embedding changes the head too."""
    targets, updates = Targets(lora, base), []
    live = {}
    if base.family and base.family.text and base.structure:
        live = {targets.find(b.name): b.name for b in base.family.live_schema.bind(base.structure, "hf")}
    for update in lora.updates:
        name = targets.target(update)[1]
        updates.append(replace(update, module=live[name].removesuffix(".weight")) if name in live else update)
        if name == targets.words and targets.is_tied:
            parts = {
                "A": update.parts["embedding_B"].transpose(),
                "B": update.parts["embedding_A"].transpose(),
            }
            names = {"A": update.names["embedding_B"], "B": update.names["embedding_A"]}
            updates.append(
                Update("lm_head" if live else targets.head.removesuffix(".weight"), 0, parts, names)
            )
    return replace(lora, updates=updates)


def _whole_layers(tensors: Mapping[str, Tensor], base: Model | None) -> Lora:
    """A full fine-tune saves the layers that it trained, and these replace the base's."""
    assert base
    modules, (structure, family) = modules_of(base, MODEL_TYPES, "whole layers"), tabled(base)
    whole: Whole = {}
    by_role: Whole = {}
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        if len(tensor.shape) != 3 or not (roles := modules.roles(module, base)):
            whole[name] = name, tensor
        elif (slot := structure.slots.get(f"{roles[0]}.{last}")) and tensor.shape == (
            len(roles),
            *slot.shape,
        ):
            by_role |= {
                f"{role}.{last}": (name, own) for role, own in zip(roles, tensor.unstack(), strict=True)
            }
        else:
            raise ReloomError(f"The adapter does not fit its base: {name} is {list(tensor.shape)}.")
    for binding in family.schema.bind(structure, "hf") if by_role else ():
        if given := next((by_role[role] for role in binding.roles if role in by_role), None):
            parts = {
                r: cast(by_role[r][1] if r in by_role else base.weights[r], given[1].dtype, r)
                for r in binding.roles
            }
            whole[binding.name] = given[0], binding.pack(parts)
    return Lora(AdapterConfig.stating(), [], whole)
