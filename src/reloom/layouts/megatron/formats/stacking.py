"""torch_dist's keys, which stack layers and experts along new first axes."""

import re
from collections.abc import Mapping

from reloom.errors import ReloomError, some
from reloom.layouts.megatron.providers import provider_of
from reloom.layouts.megatron.providers.renaming import LANGUAGE_MODEL
from reloom.layouts.megatron.settings.args import structure_of
from reloom.layouts.megatron.tables.experts import EXPERTS
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.packing import Binding
from reloom.model.structure import MAX_EXPERTS, MAX_LAYERS, Structure
from reloom.tensor.boxes import Shape

STACKED_LAYERS = re.compile(
    r"((?:\w+\.)?(?:(?:de|en)coder\.layers|decoder\.deepstack_merger_list)\.)(\D.*)", re.DOTALL
)
_STACKED_EXPERTS = re.compile(r"(.*\.)mlp\.experts\.experts\.(\D.*)", re.DOTALL)


def stacks_layers(args: Config) -> bool:
    """Megatron stacks the layers only if no setting lets them differ."""
    are_alike = all(args.get(pattern) in (None, 1) for pattern in ("moe_layer_freq", "linear_attention_freq"))
    return are_alike and not provider_of(args).numbers_layers


def stacked_key(binding: Binding, structure: Structure, with_layers: bool) -> tuple[str, Shape, Shape]:
    """Gives the key; the binding's index on each stacked axis; and the size of each."""
    name, numbers = binding.rule.name.replace(EXPERTS + "{}.", "mlp.experts.experts."), binding.numbers
    counts = () if binding.expert is None else (structure["experts"],)
    if with_layers and binding.layer is not None and binding.layer < structure["layers"]:
        return name.replace("{}.", "", 1) + binding.suffix, numbers, (structure["layers"], *counts)
    return name.format(*numbers) + binding.suffix, numbers[1:], counts


def unstack(ledger: Ledger, args: Config) -> None:
    """Also takes away a vision model's prefix, as gathering does for per-rank files."""
    renaming = provider_of(args).renaming
    # A stack of one kind of attention has only the layers of that kind.
    layers = (
        renaming.layers_by_attention(structure_of(args, "decoder", 1)) if renaming.attention_by_window else {}
    )
    _unstack(ledger, STACKED_LAYERS, "{0}{number}.{1}", MAX_LAYERS, layers)
    _unstack(ledger, _STACKED_EXPERTS, "{0}" + EXPERTS + "{number}.{1}", MAX_EXPERTS, {})
    for name in [name for name in ledger.tensors if name.startswith(LANGUAGE_MODEL)]:
        ledger.replace([name], {name.removeprefix(LANGUAGE_MODEL): ledger.tensors[name]})


def _unstack(
    ledger: Ledger, pattern: re.Pattern[str], name: str, most: int, by_module: Mapping[str, list[int]]
) -> None:
    stacked = [found for found in map(pattern.fullmatch, ledger.tensors) if found]
    counts = [ledger.tensors[found[0]].shape[:1] for found in stacked]
    if not all(counts) or sum(count for (count,) in counts) > 32 * most:
        raise ReloomError(f"{some(found[0] for found in stacked)}: not stacks of at most {most:,} tensors.")
    for found in stacked:
        parts, numbers = ledger.tensors[found[0]].unstack(), by_module.get(found[2].partition(".")[0], [])
        numbered = zip(numbers, parts, strict=True) if len(numbers) == len(parts) else enumerate(parts)
        ledger.replace([found[0]], {name.format(*found.groups(), number=n): part for n, part in numbered})
