"""Megatron's tensor names and settings, with one table for each kind of block."""

from reloom.layouts.megatron.tables import (
    attention,
    attention_and_mamba,
    cross_attention,
    deepseek_v4,
    delta_net,
    experts,
    gemma4,
    glm5_next,
    inkling2,
    latent_attention,
    mamba2,
    mlp,
    muse_spark,
    qwen4_exp,
    sparse_attention,
)

# A later table's `layers` may take layers from an earlier one's.
TABLES = (
    *(
        module.TABLE
        for module in (attention, latent_attention, sparse_attention, delta_net, mlp, experts, mamba2)
    ),
    # No flag builds these. A provider says which layers have them.
    *(
        attention_and_mamba.TABLE,
        cross_attention.TABLE,
        attention.INDEXED,
        attention.DEPTH_SCALED,
        *gemma4.TABLES,
        *deepseek_v4.TABLES,
        *muse_spark.TABLES,
        *qwen4_exp.TABLES,
        *glm5_next.TABLES,
        *inkling2.TABLES,
    ),
)
