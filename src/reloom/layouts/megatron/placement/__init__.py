"""Says where each value lies on Megatron's ranks."""
