"""Gemma 4 without its towers, dense and with experts."""

from dataclasses import replace

from reloom.families.models import gemma
from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables import layer_inputs, sharing_attention
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.model.blocks.sharing_attention import SharingAttention
from reloom.model.config import Key, Usually
from reloom.model.packing import Rule

_FAMILY = decoder_family(
    "gemma4_text",
    "Gemma4",
    settings=[
        ATTENTION_BIAS,
        gemma.activation("hidden_activation"),
        sharing_attention.SETTINGS,
        *layer_inputs.SETTINGS,
        Key("final_logit_softcapping", "logit_cap", default=0.0, null=0.0),
        Usually("use_bidirectional_attention", "vision"),  # which acts only on an image's tokens
        Usually("rope_scaling"),
    ],
    layer=[Rule("post_attention_layernorm", "attention.output_norm"), *layer_inputs.LAYER],
    live=(),
    outside=layer_inputs.OUTSIDE,
    defaults={"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}
    | {"tie_word_embeddings": True, "hidden_act": UNUSED, "rope_theta": UNUSED, "rope_scaling": UNUSED},
    mixer=SharingAttention,
    qk_norm=True,
    scaled_attention=False,
    scaled_embedding=True,
    output_norms=True,
)

GEMMA4_TEXT = replace(
    _FAMILY, classes={"Gemma4ForCausalLM": {"lm_head"}, "Gemma4TextModel": set()}, respelt=dict
)
