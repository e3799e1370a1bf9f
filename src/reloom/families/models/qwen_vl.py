"""Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from reloom.errors import Unmapped
from reloom.families.models import qwen, qwen3_5
from reloom.families.tables.decoder import decoder_family, position_sections, restated
from reloom.families.tables.vision import with_vision
from reloom.model.config import Config, Derived, Fields, Key
from reloom.model.packing import Pack, Rule

_QKV = Pack(*(f"blocks.{{}}.attn.{part}" for part in ("query", "key", "value")))
TOWER = [Rule("visual.", ""), Rule("visual.blocks.{}.attn.qkv", _QKV)]
_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_SECTIONS = [position_sections((24, 20, 20))]


def _require_oblong_experts(config: Config, fields: Fields) -> Fields:
    if fields["hidden_size"] in (fields["expert_size"], 2 * fields["expert_size"]):
        raise Unmapped(
            "Its experts' matrices are square, and transformers 4 and 5 store them transposed to each other."
        )
    return {}


QWEN2_5_VL = with_vision(
    decoder_family(
        "qwen2_5_vl_text",
        "",
        [qwen.window_switch(lambda layer, limit: layer >= limit, limit=80)],
        defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        qkv_bias=True,
    ),
    "qwen2_5_vl",
    "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_vl",
    TOWER[:1],
    [position_sections((16, 24, 24), interleaved=False)],
    stored={"model.language_model.": "model.", "model.visual.": "visual."},
    text_may_tie=True,
    is_also_flat=True,
)

_DENSE = decoder_family(
    "qwen3_vl_text",
    "",
    [qwen.ATTENTION_BIAS],
    defaults=_DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128},
    qk_norm=True,
)
_SPARSE = decoder_family(
    "qwen3_vl_moe_text",
    "",
    [
        *(row for row in qwen.experts(normalised=True) if "norm_topk_prob" not in row.keys),
        qwen.ATTENTION_BIAS,
        restated("norm_topk_prob", lambda structure: True),
        Key("num_experts_per_tok", "experts_per_token", default=4),
        Derived((), _require_oblong_experts),
    ],
    [
        Rule(
            f"mlp.experts.{name}",
            Pack(*(f"moe.experts.{{}}.{p}.weight" for p in parts)),
            transposed=True,
            stacked=True,
        )
        for name, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",)))
    ],
    defaults=_DEFAULTS | {"num_key_value_heads": 16},
    qk_norm=True,
    router_normalised=True,
)
QWEN3_VL = with_vision(_DENSE, "qwen3_vl", "Qwen3VLForConditionalGeneration", "qwen3_vl", TOWER, _SECTIONS)
QWEN3_VL_MOE = with_vision(
    _SPARSE, "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", "qwen3_vl", TOWER, _SECTIONS
)

QWEN3_5, QWEN3_5_MOE = (
    with_vision(
        text, name, f"{stem}ForConditionalGeneration", "qwen3_5", TOWER, [position_sections((11, 11, 10))]
    )
    for text, name, stem in (
        (qwen3_5.QWEN3_5_TEXT, "qwen3_5", "Qwen3_5"),
        (qwen3_5.QWEN3_5_MOE_TEXT, "qwen3_5_moe", "Qwen3_5Moe"),
    )
)
