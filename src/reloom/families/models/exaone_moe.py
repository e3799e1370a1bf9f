"""K-EXAONE."""

from dataclasses import replace

from reloom.families.live_names import FUSED_EXPERTS
from reloom.families.models import exaone4
from reloom.families.tables import exaone_prediction, latent
from reloom.families.tables.decoder import MLP, decoder_family, restated
from reloom.families.tables.delta_net import PREDICTION
from reloom.families.tables.mixtures import grouped_routing, mlp_layer_types, shared_experts
from reloom.model.blocks.experts import Experts
from reloom.model.config import Key, Usually
from reloom.model.packing import Rule
from reloom.model.schema import within

_FAMILY = decoder_family(
    "exaone_moe",
    "ExaoneMoe",
    settings=[
        exaone4.LAYERS,
        Key("num_experts", "experts"),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        Key("moe_intermediate_size", "expert_size"),
        *grouped_routing(groups=1, top_groups=1, scale=2.5),
        shared_experts("num_shared_experts", 1),
        mlp_layer_types(dense_layers=1),
        restated("is_moe_layer", lambda structure: [feed is Experts for feed in structure.each("feed")]),
        Key("num_nextn_predict_layers", "prediction_layers", default=0),
        exaone_prediction.SETTINGS,
        Usually("scoring_func", "sigmoid"),
        Usually("swiglu_limits"),  # which transformers ignores
    ],
    layer=[
        Rule("mlp.e_score_correction_bias", "moe.selection.bias", also=("mlp.gate.e_score_correction_bias",)),
        *within("mlp.shared_experts.", "moe.shared.", MLP),
    ],
    live=[*FUSED_EXPERTS, Rule("mlp.gate.e_score_correction_bias", "moe.selection.bias")],
    outside=PREDICTION,
    predictions="mtp.layers.{}.",
    defaults=exaone4.DEFAULTS,
    qk_norm=True,
    **latent.BIASED_SIGMOID,
)

EXAONE_MOE = replace(_FAMILY, former_classes={"ExaoneMoEForCausalLM": "ExaoneMoeForCausalLM"})
