"""What Megatron's table for one kind of block holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from reloom.errors import ReloomError
from reloom.model.blocks.base import Block
from reloom.model.config import Config, Setting, setting
from reloom.model.packing import Rule


class Cut(Enum):
    """How a tensor is cut between tensor-parallel ranks."""

    ROWS = auto()
    COLUMNS = auto()  # the bias stays whole
    ROWS_OF_EACH_PART = auto()  # each shard has its rows of the first role, then its rows of the next
    ROWS_IF_LOCAL = auto()  # Transformer Engine keeps these whole
    WHOLE = auto()  # every rank has all of it, and yet it is a layer with an `_extra_state`


@dataclass(frozen=True)
class Naming:
    """What decides a tensor's name, beside its role."""

    is_local: bool = True  # Megatron's own layers, and not Transformer Engine's
    is_dist: bool = False  # the keys of torch_dist, and not the names of parameters
    is_latent: bool = False
    has_experts: bool = False

    @property
    def fuses_norms(self) -> bool:
        """The local layers are saved under the fused names too in torch_dist, unless their attention is latent."""
        return not self.is_local or (self.is_dist and not self.is_latent)


@dataclass(frozen=True, kw_only=True)
class Table:
    block: type[Block]
    rules: Callable[[Naming], Sequence[Rule]]  # with names and roles that are relative to the layer
    settings: Sequence[Setting] = ()  # read and written only for a model that has the block
    # Reads which layers have the block, as `mixer` or `feed`. It is written only for a model that has it.
    layers: Setting | None = None
    cut_by: Sequence[tuple[str, str]] = ()  # each setting that TP must divide, and what it counts
    core: str = ""  # the module that computes an attention's scores, if that is not `core_attention`
    needs_engine: bool = False  # Megatron builds it from Transformer Engine's layers only


def norm(own: str, linear: str, role: str, is_fused: bool) -> Rule:
    """A norm has two names: its own, and that of the linear layer which it can be fused into."""
    names = [f"{own}.", f"{linear}.layer_norm_"][:: -1 if is_fused else 1]
    return Rule(names[0], role, suffixes=("weight", "bias"), also=(names[1],))


def is_on(args: Config, name: str) -> bool:
    return setting(args, name, bool, False)


def marked_layers(args: Config, name: str, layers: int, marks: Callable[[int, int], Any]) -> list[bool]:
    """Reads a list with a 0 or 1 for each layer, or a period, where `marks(layer, period)` applies."""
    listed = args.get(name)
    if not isinstance(listed, list):
        return [bool(marks(layer, setting(args, name, int, 0))) for layer in range(layers)]
    if len(listed) != layers or not all(isinstance(mark, int) and mark in (0, 1) for mark in listed):
        raise ReloomError(f"The run's {name} should have a 0 or a 1 for each of its {layers} layers.")
    return list(map(bool, listed))
