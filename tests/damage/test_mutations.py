"""Whatever is done to a file, reading it succeeds or is refused, soon and in little memory."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.damage.bounds import MEMORY_BYTES, TooSlow, bounded, survives
from tests.damage.specimens import CONTAINERS, LAYOUTS
from tests.damage.surfaces import sealed_table

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
)
ANY = st.integers(0, 0xFFFF)
VALUES = st.lists(st.tuples(ANY, st.integers(0, 255)), min_size=1, max_size=3)
SPLICES = st.lists(st.tuples(ANY, st.integers(0, 4), st.binary(max_size=4)), max_size=2)
ENDLESS = {"yaml", "tf-graph"}  # formats that mark no end, so that a beginning may be whole


def test_the_bounds_are_enforced():
    with pytest.raises(MemoryError), bounded():
        bytearray(2 * MEMORY_BYTES)
    with pytest.raises(TooSlow), bounded(seconds=0.02):
        sum(number for number in range(1 << 60))


@pytest.mark.parametrize("name", [*CONTAINERS, *LAYOUTS])
def test_a_specimen_is_sound_and_its_surfaces_are_written_back_whole(name, specimen):
    for surface in [s for s in specimen(name).surfaces if s.wrap is not bytes] or specimen(name).surfaces[:1]:
        with surface.holding(surface.content):
            specimen(name).read()


@pytest.mark.parametrize("name", CONTAINERS)
def test_cut_at_every_offset(name, specimen):
    read = specimen(name).read
    for surface in specimen(name).surfaces:
        for length in range(len(surface.content)):
            with surface.holding(surface.content[:length]):
                is_read = survives(read)
            is_whole = name in ENDLESS or surface.content[length:].isspace()
            # A table's block that is sealed again after the cut is a sound block with fewer entries.
            assert not is_read or is_whole or surface.wrap is sealed_table, (surface.file.name, length)


@pytest.mark.parametrize("name", CONTAINERS)
@settings(SEEDED, max_examples=120)
@given(number=ANY, values=st.just([]) | VALUES, splices=SPLICES)
def test_an_altered_container(name, specimen, number, values, splices):
    surfaces = specimen(name).surfaces
    surface = surfaces[number % len(surfaces)]
    content = bytearray(surface.with_values(values))
    for place, length, other in splices:
        start = place % (len(content) + 1)
        content[start : start + length] = other
    with surface.holding(bytes(content)):
        survives(specimen(name).read)


@pytest.mark.thorough
@pytest.mark.parametrize("name", LAYOUTS)
@settings(SEEDED, max_examples=40)
@given(number=ANY, values=VALUES)
def test_an_altered_checkpoint_is_opened_and_planned(name, specimen, number, values):
    surfaces = specimen(name).surfaces
    surface = surfaces[number % len(surfaces)]
    with surface.holding(surface.with_values(values)):
        survives(specimen(name).read)
