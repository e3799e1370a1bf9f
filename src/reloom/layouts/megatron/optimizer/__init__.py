"""The state of Megatron's distributed optimizer: read in its three forms, and written fully reshardable."""
