"""Megatron needs these names on import."""

import enum

Format = enum.Enum("Format", ["E4M3", "E5M2", "HYBRID"])


class DelayedScaling:
    pass
