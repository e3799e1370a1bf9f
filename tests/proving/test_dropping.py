"""The names that `diff` prints work in `--drop`."""

import random

import pytest

import reloom
from tests.files import editing_tensors, run_main, tensors_in

TARGETS = [("llama", "hf"), ("llama", "megatron"), ("llama", "torchtitan"), ("mixtral", "megatron-legacy")]


@pytest.mark.parametrize(("seed", "case"), list(enumerate(TARGETS)))
def test_diff_passes_over_what_it_printed_and_nothing_else(seed, case, hf_folder, tmp_path):
    source, out = hf_folder(case[0]), tmp_path / "out"
    reloom.convert(source, out, case[1])
    with editing_tensors(source) as tensors:
        for name in random.Random(seed).sample(sorted(tensors), 4):
            tensors[name] += 1
    whole = reloom.diff(source, out)
    *names, last = (tensor.name for tensor in whole.tensors)
    assert [tensor.name for tensor in reloom.diff(source, out, drop=iter(names)).tensors] == [last]
    result = reloom.diff(source, out, drop=[*names, last])
    assert result.equal and result.compared == whole.compared - 4 and last in result.a.left_out
    assert reloom.diff(source, out, for_a={"drop": last}).only_in_b == [last]
    status, printed, _ = run_main("diff", source, out, "--drop", "layers.*")
    assert status in (0, 1) and "  layers." not in printed.partition("Tensors that differ")[2]
    with pytest.raises(reloom.ReloomError, match="matches no tensor of B"):
        reloom.diff(source, out, for_b={"drop": "layers.99.*"})


def test_convert_drops_a_part_by_its_role(hf_folder, tmp_path):
    source = hf_folder("bert")
    head = [role for role in reloom.open(source).tensors if role.startswith(("pooler.", "next_"))]
    by_role = reloom.convert(source, tmp_path / "a", drop=head, set={"architectures": ["BertForMaskedLM"]})
    assert head and {f"--drop {role}" for role in head} <= set(by_role.dropped.values())
    assert not any("pooler" in name for name in tensors_in(tmp_path / "a"))


def test_a_role_does_not_take_its_neighbours_with_it(hf_folder, tmp_path):
    with pytest.raises(reloom.ReloomError, match=r"qkv_proj\.weight, which also holds"):
        reloom.convert(hf_folder("phi3"), tmp_path / "out", drop="layers.0.attention.query.weight")
