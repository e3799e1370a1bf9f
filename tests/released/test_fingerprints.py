"""Every file is written as it was when the real frameworks judged it. That shows a wrong order in a table."""

import pytest

from tests.models import RECIPES
from tests.released.fingerprints import fingerprint, recorded, source_of

RECORDED = recorded()


@pytest.mark.thorough
@pytest.mark.parametrize("name", RECORDED)
def test_every_file_is_as_recorded(name, tmp_path):
    source, options = source_of(name, tmp_path / "source")
    found = {target: fingerprint(source, options, target, tmp_path / target) for target in RECORDED[name]}
    assert found == RECORDED[name]


def test_every_recipe_is_recorded():
    assert RECIPES.keys() - RECORDED.keys() == set()
