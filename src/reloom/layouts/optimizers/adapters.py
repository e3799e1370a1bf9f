"""The training state of a LoRA run, whose optimizer knows the factors by the names that peft gives them in memory."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from reloom.errors import ReloomError, some
from reloom.layouts.optimizers.masters import confirmed_masters
from reloom.layouts.optimizers.order import Order
from reloom.layouts.optimizers.records import OWN_MASTER
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.tokens import listed
from reloom.model.training import Training

_PREFIX = "base_model.model."
_FACTOR = re.compile(
    r"(?P<module>.*?)(?P<wrappers>(?:\.base_layer)*)\.lora_(?P<part>\w+)(?P<end>\.weight|\.bias|)"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
# An adapted module has its frozen self, and then these in this order.
_PARTS = ("A", "B", "embedding_A", "embedding_B", "magnitude_vector")


def name_in_memory(name: str, config: Config) -> str:
    """It takes a name as `save_pretrained` stores it, which leaves out the adapter's own name."""
    if factor := _FACTOR.fullmatch(name):
        end = ".weight" if factor["part"] == "magnitude_vector" else factor["end"]
        return f"{name.removesuffix(factor['end'])}.default{end}"
    if name.endswith(_TOKENS):
        return f"{name}.default"
    parts = name.split(".")
    endings = tuple(map(str, listed(config.get("modules_to_save"))))
    for depth in range(_PREFIX.count(".") + 1, len(parts)):
        if ".".join(parts[:depth]).endswith(endings):
            return ".".join([*parts[:depth], "modules_to_save", "default", *parts[depth:]])
    return name


def adapter_order(names: Collection[str], config: Config, base: Order) -> Order:
    """Gives the order in memory of the stored `names`."""
    places = {name: number for number, name in enumerate(base.names)}
    ends = {name.rpartition(".")[0]: place for name, place in places.items()}

    def place(name: str) -> tuple[int, ...] | None:
        if factor := _FACTOR.fullmatch(name):
            end = ends.get(factor["module"].removeprefix(_PREFIX))
            within = (-factor["wrappers"].count("."), _PARTS.index(factor["part"]), factor["end"] == ".bias")
            return None if end is None else (end, 1, *within)
        if name.endswith(_TOKENS):
            end = ends.get(name.removeprefix(_PREFIX).removesuffix(_TOKENS))
            return None if end is None else (end, 1)
        own = places.get(name.removeprefix(_PREFIX).replace(".base_layer", ""))
        return None if own is None else (own, 0)

    found = {name: place(name) for name in names}
    if unknown := [name for name, at in found.items() if at is None]:
        raise ReloomError(
            f"The optimizer's file numbers the parameters, and the base has no place for {some(unknown, 2)}."
        )
    norms = {_PREFIX + module for module in base.layer_norms}
    return Order(
        [name_in_memory(name, config) for name in sorted(found, key=lambda n: found[n] or ())], norms
    )


def with_named_state(model: Model, state: Training, ledger: Ledger) -> Model:
    """`state` is keyed as the save's own tensors are."""
    return with_adapter_state(model, state, {name: model.origins[name][0] for name in model.weights}, ledger)


def with_adapter_state(model: Model, state: Training, sources: Mapping[str, str], ledger: Ledger) -> Model:
    """`sources` has the name in `state` of each of the unmerged adapter's tensors."""
    if strays := [n for n in state.members.keys() - set(sources.values()) if n not in ledger.remarks.dropped]:
        raise ReloomError(f"The optimizer has state for {some(sorted(strays))}, which the adapter lacks.")
    training = state.taken(sources)
    for name, moment in ((name, moment) for of in training.moments.values() for name, moment in of.items()):
        if moment.shape != model.weights[name].shape:
            raise ReloomError(
                f"{name} has the shape {list(model.weights[name].shape)}, but the optimizer's state for it has "
                f"{list(moment.shape)}."
            )
    moments = dict(training.moments)
    masters = confirmed_masters(moments.pop(OWN_MASTER, {}), model.weights, "The optimizer", ledger)
    return replace(model.holding(masters), training=replace(training, moments=moments))
