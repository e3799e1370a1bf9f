"""A LoRA as llama.cpp's `--lora` takes it: two factors for each packed matrix, and one alpha for all."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from reloom.containers.gguf import Gguf, as_read, gguf_parts, read_gguf
from reloom.errors import ReloomError, some
from reloom.families.request import Request
from reloom.layouts.base import Adapter, Options, Written
from reloom.layouts.gguf.architecture import HINT, Architecture, module_of
from reloom.layouts.gguf.file_types import plain_file_type
from reloom.layouts.gguf.fitting import architecture_for
from reloom.layouts.gguf.folders import ADAPTER_FILE, files_at
from reloom.layouts.gguf.forms import Form
from reloom.layouts.gguf.settings import ARCHITECTURE
from reloom.layouts.peft.by_role import adapter_of, factors_by_role
from reloom.layouts.peft.factors import Factors, alpha_for, fused, of_one_scale
from reloom.layouts.peft.writing import adapter_in, unmerged
from reloom.model.config import setting
from reloom.model.ledger import Ledger
from reloom.model.lora import Lora
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.quant.ggml import encode
from reloom.storage.location import Location
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor, stack
from reloom.tensor.output import OutputFile

_ALPHA, _DOWN, _UP = "adapter.lora.alpha", ".lora_a", ".lora_b"
_OF_THE_BASE = ("base_model_name_or_path", "revision")
_MERGE_IT = "Merge it, with --to gguf."


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    assert model.base
    base, architecture = model.base, architecture_for(model.base)
    by_role = factors_by_role(_plain_adapter(model), base)
    bindings = [each for each in _adaptable(base, architecture) if not by_role.keys().isdisjoint(each.roles)]
    if homeless := by_role.keys() - {role for binding in bindings for role in binding.roles}:
        names = some(by_role[role].origins[0] for role in sorted(homeless))
        raise ReloomError(f"llama.cpp would not apply {names} as an adapter. {_MERGE_IT}")
    groups = {binding.name: _matrices(binding, by_role, remarks) for binding in bindings}
    # llama.cpp divides the one alpha by each matrix's own rank.
    alphas = {
        binding.name: alpha_for(own.scale * _rescaled(binding, base, architecture), own.rank)
        for binding in bindings
        for own in groups[binding.name][:1]
    }
    [(alpha, count)] = Counter(alphas.values()).most_common(1)
    alpha = alpha or 1.0  # llama.cpp takes zero for a scale of one.
    if count < len(alphas):
        remarks.change(
            f"{len(alphas) - count:,} factors rescaled in float32, as llama.cpp has one alpha for all"
        )
    tensors, sources = dict[str, Tensor](), dict[str, tuple[str, ...]]()
    for binding in bindings:
        name, matrices = binding.name, groups[binding.name]
        down, up = ([getattr(own, side) for own in matrices] for side in ("down", "up"))
        pair = {
            "down": stack(down) if binding.rule.stacked else down[0],
            "up": stack(up) if binding.rule.stacked else up[0],
        }
        for form in _forms(binding, architecture):
            pair[str(form.factor)] = form.store(pair[str(form.factor)], base.described("gguf"))
        if alphas[name] != alpha:
            pair["up"] = affine(pair["up"], name, alphas[name] / alpha, dtype=FLOAT32)
        tensors |= {name + _DOWN: pair["down"], name + _UP: pair["up"]}
        stored = tuple(each for own in matrices for origin in own.origins for each in model.origins[origin])
        sources |= dict.fromkeys((name + _DOWN, name + _UP), stored)

    keys = {
        ARCHITECTURE: architecture.name,
        "general.type": "adapter",
        "adapter.type": "lora",
        _ALPHA: float(alpha),
    }
    keys |= {HINT + key: own for key in _OF_THE_BASE if isinstance(own := model.config.get(key), str)}
    content = Gguf(
        keys, {name: encode(t, plain_file_type(t.dtype).usual, name) for name, t in tensors.items()}
    )
    back = unmerged(_stored_adapter(content, Ledger()).on(base), base)
    roles = {name: [own for own, stored in back.origins.items() if name in stored] for name in tensors}
    origins = {own: sources[stored[0]] for own, stored in back.origins.items()}
    remarks.facts |= {"architecture": architecture.name, "alpha": alpha}
    files = [OutputFile(ADAPTER_FILE, gguf_parts(content))]
    return Written(replace(back, origins=origins), files, roles)


def _plain_adapter(model: Model) -> Lora:
    adapter = adapter_in(model)
    others = [
        name for update in adapter.updates for part, name in update.names.items() if part not in ("A", "B")
    ]
    if others := others + [stored for stored, _ in adapter.whole.values()]:
        raise ReloomError(
            f"A GGUF adapter is a plain LoRA of linear layers, with no place for {some(others)}. {_MERGE_IT}"
        )
    return adapter


def _adaptable(base: Model, architecture: Architecture) -> Iterator[Binding]:
    """llama.cpp adapts neither a vision tower nor a prediction layer."""
    structure = base.described("gguf")
    parts = structure.parts & architecture.fixed.get("parts", frozenset())
    text = structure.changed(vision="", prediction_layers=0, parts=parts)
    for binding in architecture.schema.bind(text, "gguf"):
        is_matrix = len(binding.slots[0].shape) == 2 and not binding.roles[0].startswith("embedding.")
        has_form = all(form.factor for form in _forms(binding, architecture))
        if is_matrix and has_form and module_of(binding.name) not in architecture.unadapted:
            yield binding


def _forms(binding: Binding, architecture: Architecture) -> list[Form]:
    return list(architecture.forms.get(module_of(binding.name), ()))


def _rescaled(binding: Binding, base: Model, architecture: Architecture) -> float:
    """Gives what the matrix itself is multiplied by in a GGUF file."""
    rescaling = architecture.rescaling(base.described("gguf"))
    return rescaling[2] if rescaling and fnmatchcase(binding.roles[0], rescaling[1]) else 1.0


def _rows(binding: Binding) -> list[int]:
    return [slot.shape[0] for slot in binding.slots]


def _matrices(binding: Binding, by_role: Mapping[str, Factors], remarks: Remarks) -> list[Factors]:
    """Gives the factors of the packed matrix, or of each expert in a stack, all with one rank and one scale."""
    given = of_one_scale({role: by_role[role] for role in binding.roles if role in by_role}, remarks)
    parts = [given.get(role) for role in binding.roles]
    each = len(binding.slots)
    groups = [parts[first : first + each] for first in range(0, len(parts), each)]
    found = [fused(group, _rows(binding), binding.turns) if any(group) else None for group in groups]
    widest = max(filter(None, found), key=lambda own: own.rank)
    return [own.padded(widest.rank) if own else widest.zeros(*binding.shape[-2:]) for own in found]


def read(path: Location, request: Request, ledger: Ledger) -> Adapter:
    return _stored_adapter(read_gguf(files_at(path)[0]), ledger)


def _stored_adapter(content: Gguf, ledger: Ledger) -> Adapter:
    if str(content.keys.get("adapter.type")) != "lora" or "adapter.alora.invocation_tokens" in content.keys:
        raise ReloomError("The GGUF adapter is no plain LoRA.")
    ledger.add({name: tensor.values(name) for name, tensor in content.tensors.items()})
    stored = {name: ledger.take(name) for name in list(ledger.tensors)}
    name, revision = (_base_keys(content).get(key) for key in _OF_THE_BASE)
    return Adapter(on=partial(_on, content, stored), needs_base=True, recorded_base=name, revision=revision)


def _base_keys(content: Gguf) -> dict[str, str]:
    return {key: own for key in _OF_THE_BASE if isinstance(own := content.keys.get(HINT + key), str)}


def _on(content: Gguf, stored: Mapping[str, Tensor], base: Model | None) -> Lora:
    assert base
    architecture, structure = architecture_for(base), base.described("gguf")
    if (own := str(content.keys.get(ARCHITECTURE))) != architecture.name:
        raise ReloomError(f"The adapter is for llama.cpp's {own:.40}, but its base is a {architecture.name}.")
    alpha, left = setting({_ALPHA: as_read(content.keys.get(_ALPHA))}, _ALPHA, float, 0.0), dict(stored)
    factors: dict[str, Factors] = {}
    for binding in _adaptable(base, architecture):
        names = binding.name + _DOWN, binding.name + _UP
        if not all(name in left for name in names):
            continue
        pair = {"down": left.pop(names[0]), "up": left.pop(names[1])}
        rank, (*experts, rows, columns) = pair["up"].shape[-1], binding.shape
        if (pair["down"].shape, pair["up"].shape) != ((*experts, rank, columns), (*experts, rows, rank)):
            raise ReloomError(
                f"{names[0]} and {names[1]} do not fit a base whose matrix is {list(binding.shape)}."
            )
        for form in reversed(_forms(binding, architecture)):
            pair[str(form.factor)] = form.restore(pair[str(form.factor)], (), structure)
        scale = (alpha / rank if alpha else 1.0) / _rescaled(binding, base, architecture)
        downs, ups = (tensor.unstack() if experts else [tensor] for tensor in pair.values())
        matrices = (Factors(down, up, scale, names) for down, up in zip(downs, ups, strict=True))
        parts = (part for own in matrices for part in own.split(_rows(binding), binding.turns))
        factors |= zip(binding.roles, parts, strict=True)
    if left or not factors:
        raise ReloomError(
            f"The adapter has {some(left) or 'no tensors'}, which reloom cannot place in this base."
        )
    return adapter_of(factors, {}, base, _base_keys(content))
