"""A conversion that carries the optimizer's state is interrupted and resumed like any other."""

import pytest

import reloom
from tests.resilience.helpers import Stop, contents
from tests.state.cases import RELAYS, RESUMING, assert_has_the_state_of, checkpoint, unrecorded


@pytest.mark.parametrize(("name", "layout"), RELAYS)
def test_only_the_rest_is_written(name, layout, at, jobs_run, tmp_path):
    source, options = at(checkpoint(name)), {**RESUMING, "workers": 1, **unrecorded(name)}
    reloom.convert(source, at(tmp_path / "wanted"), layout, **options)
    whole = len(jobs_run)
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(source, at(tmp_path / "out"), layout, **options, progress=Stop())
    jobs_run.clear()
    reloom.convert(source, at(tmp_path / "out"), layout, **options, resume=True)
    assert len(jobs_run) < whole
    assert contents(tmp_path / "out") == contents(tmp_path / "wanted")
    assert_has_the_state_of(name, tmp_path / "out")


def test_a_draft_without_the_state_is_not_finished_as_one_with_it(tmp_path):
    name = "state-megatron-llama-dp-reshardable"
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(checkpoint(name), tmp_path / "out", **unrecorded(name), progress=Stop())
    with pytest.raises(reloom.ReloomError):
        reloom.convert(checkpoint(name), tmp_path / "out", **unrecorded(name), optimizer=True, resume=True)
