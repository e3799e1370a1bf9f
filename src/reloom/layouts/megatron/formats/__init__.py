"""Megatron's files: torch_dist, per-rank files and fsdp_dtensor."""
