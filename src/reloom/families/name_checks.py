"""What can be told of tensors under Hugging Face's names without a table."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from reloom.errors import ReloomError, some
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.tensor.lazy import Tensor

_OF_AN_ADAPTER = re.compile(r"\.(?:lora_|base_layer\.|modules_to_save\.|ia3_l\.)")
_IN_A_LAYER = re.compile(r"((?:.*?\.)?(?:layers?|h|blocks?))\.([0-9]{1,4})\.(.*)", re.DOTALL)
_BASES = ("model", "transformer")


def require_values(ledger: Ledger) -> None:
    if empty := [
        name for name, t in ledger.tensors.items() if t.shape == (0,) and name.endswith(("weight", "bias"))
    ]:
        raise ReloomError(
            f"{len(empty):,} tensors are empty: {some(empty, 3)}. That is what a state dict holds if it was saved "
            "under ZeRO 3 or FSDP without gathering. Convert the run's own sharded checkpoint, which has the values.",
            code="damaged",
        )


def adapter_names(names: Iterable[str]) -> list[str]:
    return list(filter(_OF_AN_ADAPTER.search, names))


def refuse_adapters(ledger: Ledger, has_table: bool) -> None:
    if marked := adapter_names(ledger.tensors):
        found = f"The checkpoint holds an unmerged PEFT adapter: {some(marked, 2)}."
        if has_table:
            raise ReloomError(f"{found} Merge it first.")
        ledger.remarks.note(
            f"{found} Unless the model's own code has those names, transformers will not find its weights."
        )


def remove_attribute(ledger: Ledger) -> None:
    """The one under which a training module held the whole model, where the names leave no doubt."""
    attribute = next(iter(ledger.tensors), "").partition(".")[0] + "."
    inner = {name: name.removeprefix(attribute) for name in ledger.tensors}
    if not all(name.startswith(attribute) for name in inner):
        return
    has_base = any(name.partition(".")[0] in _BASES for name in inner.values())
    if has_base and (
        "lm_head.weight" in inner.values() or all(name.startswith("model.model.") for name in inner)
    ):
        for name in sorted(inner, key=len):
            ledger.replace([name], {inner[name]: ledger.tensors[name]})
        ledger.remarks.note(
            f"Every name began with `{attribute}`, as under a training module. That is removed."
        )


def doubts(tensors: Mapping[str, Tensor], config: Config) -> list[str]:
    """Signs that a model which reloom cannot check is not whole."""
    found = [*_prefix_doubts(tensors, config), *_layer_doubts(tensors, config)]
    size = config.get("vocab_size")
    if type(size) is int and not any(len(t.shape) == 2 and max(t.shape) >= size for t in tensors.values()):
        found.append(
            f"No matrix has a row for each of the {size:,} tokens, so the embedding seems to be missing"
        )
    return [f"{doubt}. transformers fills what it does not find at random." for doubt in found]


def _prefix_doubts(tensors: Mapping[str, Tensor], config: Config) -> Iterator[str]:
    bases = {*_BASES, str(config.get("model_type"))}
    first = {name.partition(".")[0] for name in tensors}
    second = {name.split(".")[1] for name in tensors if "." in name}
    if len(first) == 1 and second & bases and not first & (bases - {"model"}) and "auto_map" not in config:
        yield f"Every name begins with `{min(first)}.`, which looks like a training module's attribute"


def _layer_doubts(tensors: Mapping[str, Tensor], config: Config) -> Iterator[str]:
    stacks: dict[str, dict[int, set[str]]] = {}
    for match in filter(None, map(_IN_A_LAYER.fullmatch, tensors)):
        stacks.setdefault(match[1], {}).setdefault(int(match[2]), set()).add(match[3])
    for stack, layers in stacks.items():
        stated = config.get("num_hidden_layers") if len(stacks) == 1 else None
        is_shared = "num_hidden_groups" in config  # ALBERT runs one layer many times
        count = max(max(layers) + 1, min(stated, 10_000) if type(stated) is int and not is_shared else 0)
        if absent := [number for number in range(count) if number not in layers]:
            yield f"{stack} lacks the layers {some(absent)}"
        forms = Counter(map(frozenset, layers.values()))
        for number, names in layers.items():
            # Layers of another kind have names of their own, or come several times. A first may have more.
            fuller = [form for form in forms if names < form and (forms[form] > 1 or len(layers) == 2)]
            lacking = sorted(min(fuller, key=len) - names) if fuller and forms[frozenset(names)] == 1 else []
            if lacking and not (number == 0 and all("norm" in name.lower() for name in lacking)):
                yield f"{stack}.{number} lacks {some(lacking)}, which the other layers have"
