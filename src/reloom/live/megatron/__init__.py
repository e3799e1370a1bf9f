"""Live Megatron-Core models, spread over ranks. The placement that serves their checkpoints serves them too."""
