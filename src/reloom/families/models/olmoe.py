"""OLMoE."""

from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.mixtures import EXPERTS_OF_INTERMEDIATE_SIZE
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Key, Usually


def _read_head_size(config: Config, fields: Fields) -> Fields:
    return {"head_size": fields["hidden_size"] // fields["heads"]}  # its norms fit no other


OLMOE = decoder_family(
    "olmoe",
    "Olmoe",
    settings=[
        ATTENTION_BIAS,
        Derived((), _read_head_size),
        Key("num_experts", "experts", default=64, also="num_local_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        Key("norm_topk_prob", "router_normalised", default=False),
        EXPERTS_OF_INTERMEDIATE_SIZE,
        Usually("clip_qkv"),
    ],
    defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    feed=Experts,
    qk_norm=True,
    qk_norm_across_heads=True,
)
