"""Provokes a difference."""

import pytest

import reloom


def differs(source, name, to="hf", **options):
    """Gives the message of the refusal, in which `name` must be the only difference."""
    with pytest.raises(reloom.ReloomError) as refusal:
        reloom.convert(source, "memory://never-written", to, dry_run=True, **options)
    assert refusal.value.code == "differs" and list(refusal.value.accept) == [name], str(refusal.value)
    return str(refusal.value)
