"""The kernels of flash-linear-attention that gated DeltaNet trains with, in plain torch."""
