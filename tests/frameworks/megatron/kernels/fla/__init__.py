"""The kernels of flash-linear-attention that gated DeltaNet and Kimi's delta attention train with, in plain torch."""
