"""Detection does work in proportion to a folder's entries. The work is counted, since a time would vary."""

import pytest

from reloom.layouts.registry import recognised, saves_in
from reloom.storage.local import LocalFiles
from reloom.storage.location import Location

ENTRIES = 600


@pytest.fixture
def work(monkeypatch):
    """Counts each name that is listed, and each comparison with one."""
    count, names = [0], LocalFiles.names

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            count[0] += 1
            return str.__eq__(self, other)

    def listing(files, path):
        count[0] += len(found := names(files, path))
        return list(map(Name, found))

    monkeypatch.setattr(LocalFiles, "names", listing)
    return count


@pytest.mark.parametrize("tracker", ["none", "latest", "last_checkpoint"])
def test_among_many_files(tracker, work, tmp_path):
    for name in (tracker, *(f"events.{number}" for number in range(ENTRIES))):
        (tmp_path / name).touch()
    assert recognised(Location.of(tmp_path)) is None and saves_in(Location.of(tmp_path)) == []
    assert work[0] < 200 * ENTRIES


def test_one_of_deepspeeds_many_saves(work, tmp_path):
    for number in range(ENTRIES):
        (tmp_path / f"global_step{number}").mkdir()
        (tmp_path / f"global_step{number}/mp_rank_00_model_states.pt").touch()
    assert recognised(Location.of(tmp_path / "global_step7"))[1] == Location.of(tmp_path)
    assert work[0] < ENTRIES
