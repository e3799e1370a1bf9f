"""What reloom knows of one of Megatron-Bridge's providers, which keep part of their arithmetic in code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.layouts.megatron.tables.mamba2 import PATTERN
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Setting, setting
from reloom.model.packing import Rule
from reloom.model.structure import Structure

MODELS = "megatron.bridge.models"
# Written with a provider's own rotary settings, so that the tables find no stretching beside them.
UNSTRETCHED = {"use_rope_scaling": False, "rotary_seq_len_interpolation_factor": None}


@dataclass(frozen=True, kw_only=True)
class Provider:
    """Classes and functions are named from MODELS on."""

    classes: Sequence[str] = ()  # its own, of which the first is written; none if it is a plain class
    builder: str = ""  # Where Bridge has no provider, its class is a model config, from which this builds.
    transformer: str = ""  # Such a config keeps most of its fields in one of this class.
    with_experts: str = ""  # the class for a model that has experts, if that is another
    specs: Sequence[str] = ()  # its layer specs; with a plain class, the first is written
    states_spec: bool = False  # The first spec is written, since its own class has another by default.
    has_plain_layers: bool = False  # Its class is given the spec that Megatron-LM's model would be.
    loading: str = ""  # what its user must give Bridge beside the checkpoint
    fixed: Mapping[str, Any] = field(default_factory=dict)  # the settings that its code implies
    settings: Sequence[Setting] = ()  # rows that follow the tables', which do not see these rows' keys
    assumed: Config = field(default_factory=dict)  # args that the tables see in their place
    tower: Sequence[Rule] = ()  # the names of its vision tower
    renaming: Renaming = field(default_factory=Renaming)
    last_release: str = ""  # of Bridge, if later ones lack it
    only_for: Sequence[str] = ()  # With these, it is written only where Megatron-LM would lose one.
    lacks: Sequence[str] = ()  # the kinds of parallelism that it cannot be built with, by their flags
    keeps_groups_whole: bool = False  # so TP must divide the key/value heads
    numbers_layers: bool = False  # torch_dist is written with a key for each layer, in the tower too

    def has_towers_of(self, structure: Structure) -> bool:
        return (self.fixed.get("kind", "decoder"), self.fixed.get("vision", "")) == (
            structure.kind,
            structure["vision"],
        )


def require_unstretched(fields: Fields) -> None:
    if fields.get("rope_scaling"):
        raise ReloomError(
            "The run stretches its positions in a way that its provider's own rotation ignores."
        )


def expert_layers(are_alike: bool) -> Setting:
    """Writes them as a list, which also gives each layer keys of its own. Some providers build all layers alike."""

    def write(structure: Structure) -> dict[str, Any]:
        marks = [int(feed is Experts) for feed in structure.each("feed")]
        return {"moe_layer_freq": [max(marks)] * len(marks) if are_alike else marks}

    return Derived((), lambda args, fields: {}, write)


def paired_layers(structure: Structure) -> dict[str, Any]:
    """Gives the args of a hybrid model in which each block of `structure` is a layer."""

    def on_attention(marks: list[int]) -> list[int] | None:
        return [each for mark in marks for each in (mark, 0)] if any(marks) else None

    return {
        PATTERN: "".join("*E" if issubclass(feed, Experts) else "*-" for feed in structure.each("feed")),
        "num_layers": 2 * structure["layers"],
        "moe_layer_freq": 1,
        "moe_grouped_gemm": True,  # Every other hybrid model groups its experts unasked.
        "window_attn_skip_freq": on_attention([int(window > 0) for window in structure.each("window")]),
        "no_rope_freq": on_attention([int(not rotated) for rotated in structure.each("rotated")]),
    }


def two_rotary_bases(args: Config) -> tuple[float, float]:
    """Gives that of the layers with a window, and that of the others."""
    match args.get("rotary_base"):
        case [local, full]:
            return setting({"rotary_base": local}, "rotary_base", float), setting(
                {"rotary_base": full}, "rotary_base", float
            )
    raise ReloomError("The run's rotary_base should be a pair, for layers with a window and without.")
