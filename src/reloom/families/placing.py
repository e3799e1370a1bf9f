"""Moves tensors between a ledger's native names and a model's roles, by a schema."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from reloom.errors import Misfit, ReloomError, ValuesInMotion, some
from reloom.families.request import GUESSED_SETTING
from reloom.model.blocks.experts import Experts
from reloom.model.config import MAX_LABELS, Config
from reloom.model.family import Family
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.offsets import recentred
from reloom.model.packing import Binding
from reloom.model.roles import OUTPUT, VOCABULARY_ROLES, WORDS, Part
from reloom.model.schema import Schema
from reloom.model.structure import Structure
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor

UNUSED = "unused: the layer takes its keys or values from elsewhere"
Packed = dict[str, tuple[Tensor, tuple[str, ...]]]  # native name to its tensor and its roles


def stored_name(ledger: Ledger, schema: Schema, role: str) -> str | None:
    return next((name for name in schema.spellings(role) if name in ledger), None)


def read_model(
    ledger: Ledger, schema: Schema, family: Family, config: Config, *, padded_vocabulary: bool = False
) -> Model:
    """Gives the model that `config` describes, with its heads and tying decided from the tensors."""
    structure = with_stored_parts(
        family.structure(config), ledger, schema, "scale_decoder_outputs" in family.keys
    )
    model = take_tensors(
        ledger, schema.bind(structure, "source"), structure, padded_vocabulary=padded_vocabulary
    )
    return replace(model, family=family, config=config)


def with_stored_parts(
    structure: Structure, ledger: Ledger, schema: Schema, may_scale: bool = False
) -> Structure:
    """Gives `structure` with the heads that the ledger holds. A stored copy of a tied matrix is dropped."""

    def find(role: str) -> str | None:
        return stored_name(ledger, schema, role)

    # Before a role is listed for each expert. A small lack is left to `take_tensors`, which names it.
    experts = sum(site.block.experts for site in structure.sites() if isinstance(site.block, Experts))
    if experts > 1000 + sum(
        t.shape[0] if len(t.shape) == 3 and t.size else 1 for t in ledger.tensors.values()
    ):
        raise ReloomError(
            f"The settings call for {experts:,} experts in all, but the checkpoint has {len(ledger.tensors):,} tensors."
        )

    optional: tuple[Part, ...] = ("pooler", "next_sentence", "span_head", "sequence_head", "token_head")
    parts = {part for part in optional if find(f"{part}.weight")}
    if find("sequence_head.weight") == find("token_head.weight"):  # one name serves both
        per_token = "token_head" in structure.parts or (
            "sequence_head" not in structure.parts and "pooler" not in parts
        )
        parts.discard("sequence_head" if per_token else "token_head")
    head = find("sequence_head.weight") or find("token_head.weight")
    labels = ledger.tensors[head].size // structure["hidden_size"] if head else 0
    if labels > MAX_LABELS:  # each gets a name in the config
        raise ReloomError(f"{head} has {labels:,} labels; the limit is {MAX_LABELS:,}.")

    words, output, tied = find(WORDS), find(OUTPUT), structure.tied
    # A reward model keeps its base's class.
    is_declared = "lm_head" in structure.parts and "sequence_head" not in parts
    if find("lm_head.transform.weight") if structure.kind == "encoder" else output or is_declared:
        parts.add("lm_head")
    # transformers ties these by their values, whatever the config says.
    if structure.kind == "encoder-decoder":
        tied = True
        if "lm_head" in parts and not output and not structure.tied:
            ledger.remarks.differ(
                GUESSED_SETTING,
                "The config unties the LM head, but none is stored. If it was tied, say so with "
                "--set tie_word_embeddings=true"
                + (
                    " --set scale_decoder_outputs=false, as its outputs were not scaled."
                    if may_scale
                    else "."
                ),
            )
    if tied and output and not words:
        ledger.replace([output], {schema.spellings(WORDS)[0]: ledger.tensors[output]})
    elif tied and output and words:
        try:
            tied = same_bits(ledger.tensors[output], ledger.tensors[words])
        except ValuesInMotion:
            if structure.tied:
                raise
            tied = False
        if tied:
            ledger.drop(output, f"a copy of {words}, to which it is tied")
        elif structure.kind != "encoder-decoder":
            ledger.remarks.note(f"The config ties {output} to {words}, but they differ. Both are kept.")
    return structure.changed(parts=frozenset(parts), labels=labels, tied=tied)


def take_tensors(
    ledger: Ledger,
    bindings: Iterable[Binding],
    structure: Structure,
    *,
    padded_vocabulary: bool = False,
    unpack: Callable[[Binding, Tensor], dict[str, Tensor]] = Binding.unpack,
) -> Model:
    """Fills every role exactly once, from a tensor of the shape that `structure` implies."""
    tensors: dict[str, Tensor] = {}
    origins: dict[str, tuple[str, ...]] = {}
    missing = []
    for binding in bindings:
        found = [name for name in dict.fromkeys(binding.spellings) if name in ledger.tensors]
        if not found:
            missing.append(binding.name)
            continue
        name, tensor = found[0], ledger.take(found[0])
        for copy in found[1:]:
            ledger.drop_duplicate(copy, name, tensor)
        if padded_vocabulary and binding.roles[0] in VOCABULARY_ROLES:
            tensor = _without_padding(ledger, name, tensor, structure["vocab_size"])
        if tensor.shape != binding.shape:
            raise Misfit(
                f"{name} has the shape {list(tensor.shape)}, but the settings imply {list(binding.shape)}.\n"
                "If a setting is wrong, correct it with --set KEY=VALUE or --config."
            )
        tensors |= unpack(binding, tensor)
        origins |= dict.fromkeys(used := binding.used_roles, ledger.origin(name))
        if used is not binding.roles:
            rows = sum(slot.shape[0] for slot in binding.slots if slot.unused)
            ledger.remarks.dropped[f"{rows:,} rows of {name}" if used else name] = UNUSED
    if missing:
        unplaced = f"\nNo rule places these: {some(ledger.tensors)}." if ledger.tensors else ""
        if len(tensors) == len(structure.slots) - 1 and OUTPUT not in tensors and OUTPUT in structure.slots:
            unplaced += (
                "\nIf the LM head was tied to the embedding, say so with --set tie_word_embeddings=true."
            )
        # No variant of a family has so few of its tensors, and trying each would take long.
        is_hopeless = len(missing) > 8 * (len(tensors) + len(ledger.tensors))
        raise (ReloomError if is_hopeless else Misfit)(
            f"The checkpoint lacks {len(missing)} of the tensors that its settings call for: "
            f"{some(missing)}.{unplaced}"
        )
    return Model(structure=structure, weights=tensors, origins=origins, config={})


def _without_padding(ledger: Ledger, name: str, tensor: Tensor, vocab_size: int) -> Tensor:
    if not tensor.shape or tensor.shape[0] <= vocab_size:
        return tensor
    ledger.remarks.dropped[f"{name}[{vocab_size}:{tensor.shape[0]}]"] = "vocabulary padding"
    return tensor.narrow(0, 0, vocab_size)


def pack(model: Model, schema: Schema, layout: str, centred: Collection[str] = ()) -> Packed:
    """Gives the model's tensors under `schema`'s names, with exactly the `centred` norms stored less one."""
    bindings, weights = schema.bind(model.described(layout), layout), recentred(model, centred).weights
    return {binding.name: (binding.pack(weights), tuple(binding.roles)) for binding in bindings}
