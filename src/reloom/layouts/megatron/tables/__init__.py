"""Megatron's tensor names and settings, with one table for each kind of block."""

from reloom.layouts.megatron.tables import (
    attention,
    delta_net,
    experts,
    latent_attention,
    mamba2,
    mlp,
    sparse_attention,
)

# A later table's `layers` may take layers from an earlier one's.
TABLES = tuple(
    module.TABLE
    for module in (attention, latent_attention, sparse_attention, delta_net, mlp, experts, mamba2)
)
