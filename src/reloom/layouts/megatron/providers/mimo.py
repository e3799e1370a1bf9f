"""The provider of MiMo-V2-Flash."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables.mimo_attention import by_kind
from reloom.families.tables.windows import of_both_kinds
from reloom.layouts.megatron.providers.base import (
    UNSTRETCHED,
    Provider,
    expert_layers,
    require_unstretched,
    two_rotary_bases,
)
from reloom.layouts.megatron.tables.base import marked_layers
from reloom.model.blocks.attention import Attention
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.structure import Structure

_PATTERN, _SCALE = "hybrid_attention_pattern", "attention_value_scale"
_FULL_GROUPS, _SLIDING_GROUPS = "full_attn_num_query_groups", "swa_num_query_groups"


def _read(args: Config, fields: Fields) -> Fields:
    require_unstretched(fields)
    if not isinstance(args.get(_PATTERN), list) or args.get("window_attn_skip_freq"):
        raise ReloomError(f"The run should list the layers that have a window in {_PATTERN} alone.")
    (local, full), size = two_rotary_bases(args), setting(args, "v_head_dim", int)
    return by_kind(
        marked_layers(args, _PATTERN, fields["layers"], max),
        {"rope_theta": full, "kv_heads": setting(args, _FULL_GROUPS, int)},
        {"rope_theta": local, "kv_heads": setting(args, _SLIDING_GROUPS, int)}
        | {"window": setting(args, "window_size", int)},
    ) | {
        "value_head_size": 0 if size == fields["head_size"] else size,
        "value_scale": setting(args, _SCALE, float, 1.0),
    }


def _write(structure: Structure) -> dict[str, Any]:
    full_groups, sliding_groups = of_both_kinds(structure, "kv_heads")
    return UNSTRETCHED | {
        _PATTERN: [int(window > 0) for window in structure.each("window")],
        "window_size": of_both_kinds(structure, "window")[1] or 1,
        "window_attn_skip_freq": None,
        "softmax_type": "vanilla",
        "rotary_base": list(of_both_kinds(structure, "rope_theta")[::-1]),
        _FULL_GROUPS: full_groups,
        _SLIDING_GROUPS: sliding_groups,
        "v_head_dim": structure["value_head_size"] or structure["head_size"],
        _SCALE: structure["value_scale"],
    }


_KEYS = (_PATTERN, _SCALE, _FULL_GROUPS, _SLIDING_GROUPS, "window_size", "rotary_base", "v_head_dim")

MIMO_V2_FLASH = Provider(
    classes=["mimo_v2_flash.mimo_v2_flash_provider.MiMoV2FlashModelProvider"],
    specs=["mimo_v2_flash.modeling_mimo_v2_flash.mimo_v2_flash_layer_spec"],
    fixed={"mixer": Attention, "qk_norm": False, "attention_gate": False},
    settings=[Derived(_KEYS, _read, _write), expert_layers(are_alike=False)],
    only_for=["value_head_size", "value_scale", "attention_sinks"],
    keeps_groups_whole=True,
)
