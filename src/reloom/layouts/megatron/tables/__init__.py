"""Megatron's tensor names and settings, with one table for each kind of block."""

from reloom.layouts.megatron.tables import attention, delta_net, experts, latent_attention, mlp

# A later table's `layers` may take layers from an earlier one's.
TABLES = (attention.TABLE, latent_attention.TABLE, delta_net.TABLE, mlp.TABLE, experts.TABLE)
