"""The kernels of mamba_ssm that Mamba-2 trains with, in plain torch."""

__version__ = "2.3.1"
