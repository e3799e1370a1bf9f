"""Every file is written as the released version wrote it, whose outputs the real frameworks judged."""

import pytest

from tests.released.fingerprints import fingerprint, recorded, source_of

RECORDED = recorded()


@pytest.mark.parametrize("name", RECORDED)
def test_every_file_is_as_released(name, tmp_path):
    source, options = source_of(name, tmp_path / "source")
    found = {target: fingerprint(source, options, target, tmp_path / target) for target in RECORDED[name]}
    assert found == RECORDED[name]
