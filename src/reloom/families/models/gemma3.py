"""Gemma 3, without and with its vision tower."""

from dataclasses import replace

from reloom.families.models.gemma import with_output_norms
from reloom.families.tables import local_rope
from reloom.families.tables.vision import OLDER_NAMES, with_vision
from reloom.model.config import Key, Usually
from reloom.model.packing import Rule

_TEXT = with_output_norms(
    "gemma3_text",
    "Gemma3",
    [
        local_rope.LAYERS,
        Key("final_logit_softcapping", "logit_cap", default=0.0, null=0.0),
        Usually("attn_logit_softcapping"),  # which transformers ignores
    ],
    # The published configs leave out what is at its default.
    {"vocab_size": 262208, "num_attention_heads": 8, "max_position_embeddings": 131072, "rope_theta": 1e6},
    qk_norm=True,
)
_CLASSES = {
    "Gemma3ForCausalLM": {"lm_head"},
    "Gemma3TextModel": set(),
    "Gemma3TextForSequenceClassification": {"sequence_head"},
}
GEMMA3_TEXT = replace(_TEXT, classes=_CLASSES, respelt=local_rope.respelt)  # type: ignore[arg-type]

GEMMA3 = with_vision(
    GEMMA3_TEXT,
    "gemma3",
    "Gemma3ForConditionalGeneration",
    "siglip",
    [
        Rule("vision_tower.vision_model.", "tower.", also=("vision_tower.",)),
        Rule("multi_modal_projector.mm_soft_emb_norm", "projector.norm"),
        Rule("multi_modal_projector.mm_input_projection_weight", "projector.output.weight", transposed=True),
    ],
    live=[Rule("vision_tower.", "tower.")],
    stored=OLDER_NAMES,
    tied=True,
)
