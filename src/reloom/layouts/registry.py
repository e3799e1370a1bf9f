"""Every layout, in the order in which they are tried on a source."""

from collections.abc import Mapping
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts import dcp, deepspeed, fsdp_ranks, hf, libai, megatron, paddle, peft, tf_bert, torchtitan
from reloom.layouts.base import Layout
from reloom.layouts.consolidated import CONSOLIDATED
from reloom.layouts.gguf import GGUF, GGUF_LORA
from reloom.layouts.maxtext import MAXTEXT
from reloom.layouts.megatron.lora import MEGATRON_LORA
from reloom.layouts.mlx_lora import MLX_LORA
from reloom.layouts.olmo_core import OLMO_CORE
from reloom.layouts.options import Option
from reloom.layouts.peft.reading import has_values
from reloom.layouts.saves import Save
from reloom.storage.location import Location

# hf comes late, since other layouts reuse its file names, and GGUF last, since such a file often lies beside a model.
LAYOUTS = {
    layout.name: layout
    for layout in (
        MLX_LORA,
        peft.PEFT,
        deepspeed.DEEPSPEED_UNIVERSAL,
        deepspeed.DEEPSPEED_KERNEL,
        deepspeed.DEEPSPEED_TORCH,
        deepspeed.DEEPSPEED_ZERO,
        MAXTEXT,
        torchtitan.TORCHTITAN,
        OLMO_CORE,
        dcp.DCP,
        fsdp_ranks.FSDP_RANKS,
        MEGATRON_LORA,
        megatron.MEGATRON,
        megatron.MEGATRON_LEGACY,
        libai.LIBAI,
        paddle.PADDLE,
        tf_bert.TF_BERT,
        CONSOLIDATED,
        hf.HF,
        GGUF_LORA,
        GGUF,
    )
}


def layout_named(name: str) -> Layout:
    if name not in LAYOUTS:
        raise ReloomError(
            f"There is no layout called {name}. There are: {', '.join(sorted(LAYOUTS))}.", code="usage"
        )
    return LAYOUTS[name]


def recognised(path: Location) -> tuple[Layout, Location] | None:
    """Gives the layout of the checkpoint at `path`, by its content, and its top folder."""
    found = ((layout, root) for layout in LAYOUTS.values() if (root := layout.recognise(path)))
    first = next(found, None)
    # Under ZeRO 3 and FSDP, a Trainer may leave the adapter's own file empty or unwritten, beside the shards.
    if first == (peft.PEFT, path):
        save = next((each for each in found if not each[0].adapter and each[0] is not hf.HF), None)
        return save if save and not has_values(path) else first
    return first


def saves_in(run: Location) -> list[Save]:
    for find in dict.fromkeys(layout.saves for layout in LAYOUTS.values()):
        if saves := find(run):
            return sorted(saves, key=lambda save: (save.number is None, save.number or 0, save.name))
    return []


def declared_options() -> dict[str, tuple[Option, list[str]]]:
    """Gives each option by its keyword, with the layouts that take it."""
    found: dict[str, tuple[Option, list[str]]] = {}
    for layout in LAYOUTS.values():
        for option in layout.options:
            found.setdefault(option.name, (option, []))[1].append(layout.name)
    return found


def option_help(name: str) -> str:
    """Gives each meaning of an option with the layouts for which it holds."""
    takers: dict[str, list[str]] = {}
    for layout in LAYOUTS.values():
        for option in layout.options:
            if option.name == name:
                takers.setdefault(option.help, []).append(layout.name)
    return " ".join(f"{meaning} For --to {', '.join(layouts)}." for meaning, layouts in takers.items())


def options_for(layout: Layout, keywords: Mapping[str, object]) -> dict[str, Any]:
    """Gives the fields of `Options` that the user gave."""
    declared, own = declared_options(), {option.name: option for option in layout.options}
    if unknown := sorted(keywords.keys() - declared.keys()):
        raise TypeError(f"convert() got an unexpected keyword argument {unknown[0]!r}")
    given = {}
    for name, value in keywords.items():
        option, takers = declared[name]
        if value is None or (option.kind is bool and not value):
            continue
        if name not in own:
            raise ReloomError(
                f"{option.flag} has no meaning for --to {layout.name}; it applies to {' or '.join(takers)}.",
                code="usage",
            )
        given[name] = own[name].parse(option.flag, value)
    return given
