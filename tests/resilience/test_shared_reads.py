"""Bytes that several jobs need are read once."""

import pickle
import random
import threading
from functools import partial
from importlib import import_module
from itertools import pairwise

import numpy as np
import pytest

import reloom
from benchmarks.synthetic import hf_shapes, write_hf
from reloom.compare.sweep import in_pieces
from reloom.conversion.convert import Conversion
from reloom.publish import jobs, local
from reloom.publish.parts import plan_equal_jobs
from reloom.quant import found_rows, nvfp4
from reloom.quant.block_fp8 import BlockFp8
from reloom.storage import shared_reads
from reloom.storage.local import LocalFiles
from reloom.tensor.checks import Duplicate
from reloom.tensor.dtypes import BFLOAT16
from reloom.tensor.lazy import Zeros
from reloom.tensor.stored import from_array
from tests.resilience.helpers import Store, weights

LLAMA = {"model_type": "llama", "vocab_size": 200, "hidden_size": 512, "intermediate_size": 1280}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 8}
RANKS = {"to": "megatron-legacy", "tp": 8, "pp": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_hf(tmp_path_factory.mktemp("shared") / "model", LLAMA, hf_shapes(LLAMA))


@pytest.fixture(autouse=True)
def _jobs_of_a_part_of_a_matrix(monkeypatch):
    monkeypatch.setattr(local, "plan_jobs", partial(jobs.plan_jobs, job_bytes=120_000))
    monkeypatch.setattr(local.LocalDraft, "journal_seconds", 9)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("reloom.storage.coalescing.GAP_WORTH_A_REQUEST", 2000)


def times_read(model):
    return sum(Store.reads) / (model / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("workers", "are_equal"), [(5, False), (1, True)])
def test_a_column_cut_is_read_once(workers, are_equal, model, tmp_path, monkeypatch):
    if are_equal:  # as for S3
        monkeypatch.setattr(local, "plan_jobs", partial(plan_equal_jobs, job_bytes=240_000))
    reloom.convert(f"store://{model}", tmp_path / "out", workers=workers, **RANKS)
    assert times_read(model) < 1.05 and reloom.diff(model, tmp_path / "out").equal


def test_a_cluster_reads_it_once_too(model, tmp_path, monkeypatch):
    class Pickling:
        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def run(self, work, items):
            yield from ((item, work(pickle.loads(pickle.dumps(item)))) for item in items)

    monkeypatch.setattr(Conversion, "cluster", lambda self: Pickling())
    reloom.convert(f"store://{model}", tmp_path / "out", **RANKS)
    assert times_read(model) < 1.05 and reloom.diff(model, tmp_path / "out").equal


@pytest.mark.parametrize("most", [300_000, 1 << 30])
def test_what_is_held_is_bounded_and_let_go(most, model, tmp_path, monkeypatch):
    groups, held, end = set(), [], shared_reads.SharedReads.end

    def holding():
        lists = [pieces for group in groups for pieces in (group._pieces or {}).values()]
        return sum(len(piece.data or b"") for pieces in lists for piece in pieces)

    def ending(group, user):
        groups.add(group)
        held.append(holding())
        end(group, user)

    monkeypatch.setattr(shared_reads, "MOST_SHARED_BYTES", most)
    monkeypatch.setattr(shared_reads.SharedReads, "end", ending)
    reloom.convert(f"store://{model}", tmp_path / "out", workers=1, **RANKS)
    assert 0 < max(held) <= min(most, 8 * 150_000) and not holding()
    assert reloom.diff(model, tmp_path / "out").equal


@pytest.mark.parametrize(("method", "passes"), [("fp8", 1), ("fp8-row", 1), ("int4", 1), ("nvfp4", 2)])
def test_scales_take_no_pass_of_their_own(method, passes, model, tmp_path, monkeypatch):
    def counting(files, path, ranges, read=LocalFiles.read_ranges):
        ranges = list(ranges)
        Store.reads += [len(buffer) for _, buffer in ranges]
        read(files, path, ranges)

    monkeypatch.setattr(local, "plan_jobs", partial(jobs.plan_jobs, job_bytes=700_000))
    monkeypatch.setattr(import_module("reloom.steps.quantise"), "_SAMPLED_TENSORS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(LocalFiles, "read_ranges", counting)
        reloom.convert(model, tmp_path / "out", quantize=method, workers=1)
    assert times_read(model) < passes + 0.3
    monkeypatch.setattr(found_rows, "_MOST_BYTES", 0)
    reloom.convert(model, tmp_path / "computed", quantize=method)
    assert weights(tmp_path / "out") == weights(tmp_path / "computed")


@pytest.mark.parametrize("seed", range(10))
def test_found_rows_are_given_back_in_any_windows(seed):
    draw, values = random.Random(seed), np.arange(50 * 7).reshape(50, 7)
    found, is_kept = found_rows.FoundRows(), np.zeros(50, bool)
    edges = sorted(draw.sample(range(51), 12))
    for top, bottom in draw.sample(list(pairwise(edges)), 8):
        found.put(top, values[top:bottom])
        is_kept[top:bottom] = True
    for _ in range(6):
        (top, bottom), left = sorted(draw.sample(range(51), 2)), draw.randrange(7)
        out, is_given = np.full((bottom - top, 7 - left), -1), np.ones(bottom - top, bool)
        for start, stop in found.take((top, left), out):
            is_given[start:stop] = False
        assert (is_given == is_kept[top:bottom]).all()
        assert (out[is_given] == values[top:bottom, left:][is_given]).all()
        is_kept[top:bottom] = False


@pytest.mark.parametrize("shape", [(4096, 14_336), (14_336, 4096), (7168, 18_432)])
def test_a_quantised_matrix_is_checked_in_whole_rows_of_blocks(shape):
    values = BlockFp8().encode("weight", Zeros(shape, BFLOAT16)).values
    pieces = in_pieces(Duplicate(values, values, ""))
    assert len(pieces) > 1 and sum(piece.copy.size for piece in pieces) == values.size
    assert all(piece.copy.shape[1] == shape[1] for piece in pieces)
    assert not any(piece.copy.shape[0] % 128 for piece in pieces)


@pytest.mark.parametrize("seed", range(6))
def test_a_global_scale_is_found_band_by_band_even_after_a_failure(seed, monkeypatch):
    def peak_of(rows, real=nvfp4.peak_of):
        seen.append(rows.size)
        if len(seen) == failing:
            raise OSError
        return real(rows)

    generator, seen, failing = np.random.default_rng(seed), [], seed + 1
    matrices = [generator.normal(size=(generator.integers(20, 40), 32)).astype("f4") for _ in range(2)]
    matrices[0][5 * seed % 20, seed] = -9
    monkeypatch.setattr(nvfp4, "_SHARE_OF_A_PASS", 5 * 32)
    monkeypatch.setattr(nvfp4, "peak_of", peak_of)
    scale = nvfp4.GlobalScale((1,), np.dtype("f4"), tuple(map(from_array, matrices)), "weight")
    with pytest.raises(OSError):
        scale.read()
    assert scale.read()[0] == scale.read()[0] == np.float32(448 * 6) / np.float32(9)
    assert sum(seen) - seen[seed] == sum(each.size for each in matrices)


def test_no_whole_matrix_is_read_to_sample_the_error(model, tmp_path, monkeypatch):
    def peak_of(rows, real=nvfp4.peak_of):
        if threading.current_thread() is threading.main_thread():
            sampled.append(rows.shape[0])
        return real(rows)

    sampled = []
    monkeypatch.setattr(nvfp4, "peak_of", peak_of)
    reloom.convert(model, tmp_path / "out", quantize="nvfp4")
    assert set(sampled) == {128}
