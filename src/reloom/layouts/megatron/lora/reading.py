"""Reads a Megatron adapter as the one that peft would have: an update of a fused matrix becomes one of each part."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from reloom.errors import ReloomError, some
from reloom.families.request import GUESSED_SETTING, Request
from reloom.layouts.base import Adapter
from reloom.layouts.megatron.formats.dist_reading import read_stored
from reloom.layouts.megatron.formats.folders import iteration_folder
from reloom.layouts.megatron.formats.stacking import STACKED_LAYERS
from reloom.layouts.megatron.lora.runs import RUN_KEYS, Run, bridge_run, swift_run
from reloom.layouts.megatron.placement.gathering import gathered_name
from reloom.layouts.megatron.placement.names import schema
from reloom.layouts.megatron.providers import namer_of
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.layouts.megatron.reading import args_in, describes_model
from reloom.layouts.megatron.settings.args import has_centred_norms, structure_of
from reloom.layouts.megatron.settings.plain_form import in_plain_form, pairs_layers
from reloom.layouts.megatron.tables.base import Cut
from reloom.layouts.megatron.tables.experts import EXPERTS
from reloom.layouts.peft.by_role import adapter_of, tabled
from reloom.layouts.peft.factors import Factors, among_zeros, fused
from reloom.model.config import Config
from reloom.model.differences import differences
from reloom.model.ledger import Ledger
from reloom.model.lora import Lora, Whole
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.remarks import Difference, Remarks
from reloom.model.roles import VOCABULARY_ROLES
from reloom.model.structure import MAX_LAYERS, Structure
from reloom.storage.location import Location
from reloom.tensor.checks import same_bits
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor
from reloom.tensor.weaving import weave

BASE_SETTINGS = Difference(
    "base-settings",
    "A Megatron adapter was trained with other settings than its base has.",
    "Give the run's values with `--set`, or name the right base with `--base`.",
)

_FACTOR = re.compile(
    r"(?P<module>.+?)\.(?:adapter\.(?:adapter_(?P<part>q|k|v|gate|up)\.)?(?P<bridge>linear_in\.weight|"
    r"linear_out\.weight|weight_magnitude)|(?P<swift>lora_[AB])\.default\.weight)"
)
_KINDS = {"linear_in.weight": "down", "linear_out.weight": "up", "weight_magnitude": "magnitudes"}
_KINDS |= {"lora_A": "down", "lora_B": "up"}
# Of CanonicalLoRA, which has an adapter for each.
_PARTS = {"q": "query", "k": "key", "v": "value", "gate": "gate", "up": "up"}
_EXPERT = re.compile(rf"{re.escape(EXPERTS)}[0-9]+\.")
_ALL_EXPERTS = "mlp.experts.experts."
_SHARED_DOWN = "mlp.shared_experts.linear_fc2"
_IN_A_LAYER = re.compile(r"decoder\.layers\.([0-9]{1,9})\.(mlp\.)?")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(?:modules_to_save\.default|base_layer)\.")
# A run's config.json may not say these, or its data decides them.
_UNRECORDED = ("vocab_size", "max_positions", "parts", "labels", "prediction_layers")

Stored = tuple[str, Tensor]


@dataclass(frozen=True)
class StoredAdapter:
    run: Run
    tensors: Mapping[str, Stored]  # by plain name, with a number for each layer, and the experts stacked

    def on(self, base: Model | None, remarks: Remarks) -> Lora:
        assert base
        structure, _ = tabled(base)
        if "sequence_head" in structure.parts:
            raise ReloomError("The base is a classifier, and a Megatron adapter is that of a language model.")
        _compare(self.run.args, structure, remarks)
        modules, others = self._by_module()
        factors: dict[str, Factors] = {}
        whole: Whole = {}
        unplaced = {*modules, *others}
        names = schema(structure, is_local=False, is_dist=True, renaming=self._renaming(structure))
        for binding in names.bind(structure, "megatron"):
            for name in (_EXPERT.sub(_ALL_EXPERTS, spelling) for spelling in binding.spellings):
                if name in others:
                    whole |= self._whole(binding, *others[name], base)
                    unplaced.discard(name)
                module = name.removesuffix(".weight")
                if module in modules and module != name and len(binding.shape) == 2:
                    for part, stored in modules[module].items():
                        factors |= self._factors(binding, part, stored, structure)
                    unplaced.discard(module)
        if unplaced:
            raise ReloomError(
                f"The adapter changes {some(sorted(unplaced))}. Either its base has no such matrix, and --base "
                "should name another, or it is one whose rows reloom cannot order, such as an in_proj."
            )
        if not factors:
            raise ReloomError("The adapter holds no LoRA factors.")
        remarks.note(*self._surprises(modules))
        if not self.run.is_sharding_known and any(map(_depends_on_sharding, modules, modules.values())):
            remarks.differ(
                GUESSED_SETTING,
                "No run_config.yaml records the run's sharding, on which this adapter's update depends. Assuming one "
                f"rank; --set {RUN_KEYS[0]}=N settles it, and --set takes {some(RUN_KEYS[1:])} too.",
            )
        changed = {stored for role, (stored, t) in whole.items() if not same_bits(t, base.weights[role])}
        remarks.dropped |= {
            name: "the same as in the base" for name, _ in whole.values() if name not in changed
        }
        keys = {"task_type": "CAUSAL_LM", "base_model_name_or_path": self.run.hub_base or self.run.base}
        return adapter_of(factors, {r: pair for r, pair in whole.items() if pair[0] in changed}, base, keys)

    def _surprises(self, modules: Collection[str]) -> Iterator[str]:
        run = self.run
        if not run.is_swift and run.etp > 1 and any(m.endswith(f"{_ALL_EXPERTS}linear_fc2") for m in modules):
            yield (
                f"At ETP {run.etp}, Bridge's adapter of an expert's linear_fc2 is not the product of its factors. "
                "It is read as the run computed it, at a higher rank."
            )
        if run.shared_expert_copies > 1 and any(module.endswith(_SHARED_DOWN) for module in modules):
            yield (
                f"With moe_shared_expert_overlap at TP {run.tp}, Bridge adds the update of a shared expert's "
                f"linear_fc2 {run.tp} times. It is read as the run computed it."
            )

    def _renaming(self, structure: Structure) -> Renaming:
        """An adapter has no last norm to show that its layers are pairs, so their numbers must."""
        layers = filter(None, map(_IN_A_LAYER.match, self.tensors))
        may_pair = pairs_layers(self.run.args) or namer_of(structure).renaming.layers_for_each > 1
        is_paired = may_pair and all(int(layer[1]) % 2 == bool(layer[2]) for layer in layers)
        return Renaming(layers_for_each=2 if is_paired or structure["streams"] else 1)

    def _by_module(self) -> tuple[dict[str, dict[str | None, dict[str, Stored]]], dict[str, Stored]]:
        modules: dict[str, dict[str | None, dict[str, Stored]]] = defaultdict(lambda: defaultdict(dict))
        others = {}
        for name, stored in self.tensors.items():
            if found := _FACTOR.fullmatch(name):
                modules[found["module"]][found["part"]][_KINDS[found["bridge"] or found["swift"]]] = stored
            else:
                others[name] = stored
        return modules, others

    def _factors(
        self, binding: Binding, part: str | None, stored: Mapping[str, Stored], structure: Structure
    ) -> dict[str, Factors]:
        origins = tuple(name for name, _ in stored.values())
        if not {"down", "up"} <= stored.keys():
            raise ReloomError(f"The adapter has {some(origins)}, but not both factors.", code="damaged")
        own = {
            kind: _of_expert(binding, *pair, 1 + (kind != "magnitudes"), structure)
            for kind, pair in stored.items()
        }
        slots = dict(zip(binding.roles, binding.slots, strict=True))
        if part:
            slots = {role: slot for role, slot in slots.items() if role.endswith(f".{_PARTS[part]}.weight")}
        rows, rank = [slot.shape[0] for slot in slots.values()], own["down"].shape[0]
        if binding.roles[0] in VOCABULARY_ROLES and not part and own["up"].shape[0] > rows[0]:
            own = {kind: t if kind == "down" else t.narrow(0, 0, rows[0]) for kind, t in own.items()}
        shapes = {"down": (rank, binding.shape[1]), "up": (sum(rows), rank), "magnitudes": (sum(rows),)}
        for kind, tensor in own.items():
            if tensor.shape != shapes[kind] or not rank or tensor.dtype not in FLOATS:
                raise ReloomError(
                    f"The adapter does not fit its base: {stored[kind][0]} is {tensor.dtype.name} "
                    f"{list(tensor.shape)}, but {binding.name} is {list(binding.shape)}, which at rank {rank} "
                    f"needs {list(shapes[kind])}."
                )
        self._require_plain_sum(binding, "magnitudes" in own, structure)
        if part in ("gate", "up"):
            ranks = self.run.tp if binding.expert is None else self.run.etp
            own["up"] = _unhalved(own["up"], ranks, origins[0])
        factors = Factors(own["down"], own["up"], self.run.scale(rank), origins, own.get("magnitudes"))
        if binding.expert is not None and binding.rule.cut is Cut.COLUMNS and not self.run.is_swift:
            factors = _as_expert_ranks_compute(factors, self.run.etp)
        if binding.name.endswith(f"{_SHARED_DOWN}.weight"):
            factors = replace(factors, scale=factors.scale * self.run.shared_expert_copies)
        turns = 1 if part else turns_of_up(binding, self.run.is_swift, self.run.tp)
        if any(count % turns for count in rows):
            raise ReloomError(f"{binding.name} cannot have been cut between {turns} ranks.")
        return dict(zip(slots, factors.split(rows, turns), strict=True))

    def _require_plain_sum(self, binding: Binding, is_dora: bool, structure: Structure) -> None:
        if binding.rule.paired:
            raise ReloomError(
                f"The adapter changes {binding.name}, whose rows transformers keeps in another order. "
                "reloom does not move such factors between the two."
            )
        if ends_in_a_norm(binding, structure):
            raise ReloomError(
                f"The run added its update of {binding.name} after the norm that is part of that layer, so no weight "
                "and no peft adapter computes the same."
            )
        has_bias = binding.roles[0].removesuffix("weight") + "bias" in structure.slots
        if is_dora and (self.run.tp > 1 or has_bias):
            how = (
                f"at TP {self.run.tp}, where each rank norms its own part"
                if self.run.tp > 1
                else "which has a bias"
            )
            raise ReloomError(f"Bridge's DoRA is not peft's on {binding.name}, {how}.")
        if self.run.is_swift and len(binding.roles) == 4:
            raise ReloomError(
                f"ms-swift has two orders for the gated attention in {binding.name}. Export it there."
            )

    def _whole(self, binding: Binding, stored: str, tensor: Tensor, base: Model) -> Whole:
        """Gives a tensor that was trained in full, or a router's running bias."""
        structure, _ = tabled(base)
        tensor = _of_expert(binding, stored, tensor, len(binding.shape), structure)
        if binding.roles[0] in VOCABULARY_ROLES and tensor.shape[0] > binding.shape[0]:
            tensor = tensor.narrow(0, 0, binding.shape[0])
        if tensor.shape != binding.shape:
            raise ReloomError(
                f"The adapter does not fit its base: {stored} is {list(tensor.shape)}, "
                f"but the base's is {list(binding.shape)}."
            )
        if binding.slots[0].is_norm_scale and (base.centred or has_centred_norms(self.run.args)):
            raise ReloomError(
                f"The adapter holds {stored}, a norm that may be stored less one. Export it with its trainer."
            )
        return {role: (stored, part) for role, part in binding.unpack(tensor).items()}


def _depends_on_sharding(module: str, parts: Mapping[str | None, Mapping[str, Stored]]) -> bool:
    is_dora = any("magnitudes" in stored for stored in parts.values())
    return is_dora or "gate" in parts or "up" in parts or module.endswith("experts.linear_fc2")


def read(path: Location, request: Request, ledger: Ledger) -> Adapter:
    """Empties the ledger again, since the base is read through it next."""
    folder = iteration_folder(path)
    keys = ("lora_alpha", *RUN_KEYS)
    overrides = {key: value for key, value in request.overrides.items() if key in keys}
    _, common = read_stored(folder, False, ledger)
    ledger.remarks.facts["iteration"] = folder.name
    stored = {name: ledger.take(name) for name in list(ledger.tensors)}
    is_swift = any(".lora_A." in name for name in stored)
    run = swift_run(args_in(common), overrides, folder) if is_swift else bridge_run(folder, overrides)
    on = partial(stored_adapter(run, stored).on, remarks=ledger.remarks)
    return Adapter(on=on, needs_base=True, recorded_base=run.base, own_keys=keys)


def stored_adapter(run: Run, stored: Mapping[str, Tensor]) -> StoredAdapter:
    tensors = {}
    for key, tensor in stored.items():
        name = gathered_name(_WRAPPERS.sub("", key))
        if not (stacked := STACKED_LAYERS.fullmatch(name)):
            tensors[name] = key, tensor
        elif tensor.shape and tensor.shape[0] <= MAX_LAYERS:
            tensors |= {f"{stacked[1]}{n}.{stacked[2]}": (key, t) for n, t in enumerate(tensor.unstack())}
        else:
            raise ReloomError(f"{key} is not a stack of at most {MAX_LAYERS:,} layers.")
    return StoredAdapter(run, tensors)


def ends_in_a_norm(binding: Binding, structure: Structure) -> bool:
    """Bridge builds Gemma's norm after a block into the block's last linear layer, which an adapter wraps whole."""
    block = binding.roles[0].rsplit(".", 2)[0]
    is_last = binding.name.endswith(("linear_proj.weight", "linear_fc2.weight"))
    return is_last and f"{block}.output_norm.weight" in structure.slots


def turns_of_up(binding: Binding, is_swift: bool, tp: int) -> int:
    """Bridge saves fc1's `up` as Megatron saves fc1. ms-swift lays its ranks' shards end to end, and cuts no expert."""
    is_by_rank = is_swift and binding.rule.cut is Cut.ROWS_OF_EACH_PART and binding.expert is None
    return tp if is_by_rank else binding.turns


def _of_expert(binding: Binding, name: str, tensor: Tensor, axes: int, structure: Structure) -> Tensor:
    """Experts that share a factor may store it once."""
    if (
        binding.expert is not None
        and len(tensor.shape) == axes + 1
        and tensor.shape[0] == structure["experts"]
    ):
        return tensor.narrow(0, binding.expert, binding.expert + 1).reshape(tensor.shape[1:])
    if len(tensor.shape) != axes:
        raise ReloomError(
            f"The adapter does not fit its base: {name} is {list(tensor.shape)} in a layer, but {binding.name} is "
            f"{list(binding.shape)}"
            + f", one of {structure['experts']} experts" * (binding.expert is not None)
            + "."
        )
    return tensor


def _unhalved(up: Tensor, ranks: int, name: str) -> Tensor:
    """Bridge saves the adapter of a gate alone as it saves a fused one: each rank's first half, then each second."""
    if up.shape[0] % (2 * ranks) and ranks > 1:
        raise ReloomError(f"{name} cannot have been cut between {ranks} ranks.")
    return weave(up.chunk(2), ranks) if ranks > 1 else up


def _as_expert_ranks_compute(factors: Factors, ranks: int) -> Factors:
    """Bridge does not sum an expert's `down` over its ranks. Each rank computes its rows of the output from its own
    inputs alone, and the dispatcher then adds up `ranks` copies of the result."""
    if ranks == 1:
        return factors
    outputs, inputs = factors.up.shape[0], factors.down.shape[1]
    if outputs % ranks or inputs % ranks:
        raise ReloomError(f"{factors.origins[0]} cannot have been cut between {ranks} ranks.")
    parts = [
        replace(
            factors, down=among_zeros(down, n * down.shape[1], inputs), up=up, scale=factors.scale * ranks
        )
        for n, (down, up) in enumerate(
            zip(factors.down.chunk(ranks, 1), factors.up.chunk(ranks), strict=True)
        )
    ]
    return fused(parts, [outputs // ranks] * ranks, 1)


def _compare(args: Config, structure: Structure, remarks: Remarks) -> None:
    if describes_model(args) and not structure["vision"]:
        recorded = structure_of(in_plain_form(args), "decoder", structure["vocab_size"])
        recorded = recorded.changed(**{name: structure[name] for name in _UNRECORDED})
        if found := differences(recorded, structure):
            pairs = (
                f"{name} is {run!r} in the run and {base!r} in the base"
                for name, (run, base) in found.items()
            )
            if found.keys() & {"heads", "kv_heads", "head_size", "layers"}:
                raise ReloomError(f"The adapter does not fit its base: {some(pairs)}.")
            remarks.differ(
                BASE_SETTINGS, f"The base's settings are followed, but {some(pairs)}. --set changes them."
            )
