"""Sound containers that, as a checkpoint, claim too much, point outside, or change while they are read."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import reloom
from reloom import ReloomError
from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.conversion.planning import plan_conversion
from reloom.tensor.dtypes import BYTE
from reloom.tensor.lazy import Zeros
from tests.damage.bounds import bounded
from tests.files import editing_json, editing_tensors, write_files


@pytest.fixture
def copy_of(specimen, tmp_path):
    return lambda name: shutil.copytree(specimen(name).folder, tmp_path / "checkpoint")


def assert_refused(folder, message):
    with bounded(seconds=2), pytest.raises(ReloomError, match=message):
        reloom.open(folder)


def one_rank(folder, saved):
    (folder / "mp_rank_00").mkdir()
    torch.save(saved, folder / "mp_rank_00/model_optim_rng.pt")
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        pytest.param({"num_hidden_layers": 10**9}, "limit is 4,096 layers", id="layers"),
        pytest.param({"n_routed_experts": 10**9}, "experts in all", id="experts past the limit"),
        pytest.param(
            {"n_routed_experts": 200_000}, "but the checkpoint has", id="experts that are not stored"
        ),
        pytest.param({"num_attention_heads": 10**9}, "heads in all", id="heads"),
        pytest.param({"vocab_size": 1 << 40}, "the settings imply", id="vocabulary"),
        pytest.param({"hidden_size": 10**400}, "within reason", id="huge number"),
        pytest.param({"rms_norm_eps": float("nan")}, "within reason", id="not a number"),
    ],
)
def test_a_number_in_the_config(settings, message, copy_of):
    with editing_json((folder := copy_of("hf-moe")) / "config.json") as config:
        config |= settings
    assert_refused(folder, message)


def test_millions_of_ranks_in_megatrons_args(tmp_path):
    sizes = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 10**6}
    assert_refused(one_rank(tmp_path, {"args": sizes}), r"limit of 2\^16 ranks")


def test_one_state_dict_for_thousands_of_virtual_stages(tmp_path):
    stages = dict.fromkeys((f"model{n}" for n in range(5000)), dict.fromkeys(map(str, range(5000))))
    assert_refused(one_rank(tmp_path, stages), "repeats another part")


def test_a_billion_heads_in_an_empty_matrix(tmp_path):
    state = {"language_model.encoder.layers.0.attention.query_key_value.weight": torch.empty(3 * 10**9, 0)}
    assert_refused(
        one_rank(tmp_path, {"args": {"num_attention_heads": 10**9}, "model": state}), "taken apart"
    )


def test_millions_of_labels(copy_of):
    with editing_tensors(folder := copy_of("hf-bert")) as tensors:
        tensors["classifier.weight"] = torch.zeros(2_000_000, dtype=torch.int8)
    with editing_json(folder / "config.json") as config:
        config["hidden_size"] = config["num_attention_heads"] = 1
    (folder / "model.safetensors.index.json").unlink()
    assert_refused(folder, "2,000,000 labels")


def test_one_zero_parameter_under_thousands_of_names(copy_of):
    file = (folder := copy_of("deepspeed-zero2-bert")) / "global_step2/mp_rank_00_model_states.pt"
    saved = torch.load(file, weights_only=False)
    largest = max(saved["module"], key=lambda name: saved["module"][name].numel())
    torch.save(saved | {"shared_params": dict.fromkeys(map(str, range(30_000)), largest)}, file)
    assert_refused(folder, "100 times")


def test_one_zero_partition_listed_thousands_of_times(tmp_path):
    (tag := tmp_path / "global_step1").mkdir()
    state = {
        "zero_stage": 2,
        "partition_count": 1,
        "single_partition_of_fp32_groups": [torch.ones(9999)] * 5000,
    }
    torch.save({"optimizer_state_dict": state}, tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    torch.save({"module": {}}, tag / "mp_rank_00_model_states.pt")
    assert_refused(tmp_path, "100 times")


def test_a_billion_empty_fp8_experts(copy_of):
    with editing_tensors(folder := copy_of("hf-gpt2")) as tensors:
        tensors["w"] = torch.empty(10**9, 0, 0, dtype=torch.float8_e4m3fn)
        tensors["w_scale_inv"] = torch.empty(10**9, 0, 0)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [1, 1]}
    assert_refused(folder, "taken apart")


@pytest.mark.parametrize("shape", [(10**7, 0), (10**6, 1)], ids=["empty", "of one byte each"])
def test_a_stack_of_millions_of_experts(shape, tmp_path):
    stack = Chunked(shape, [((0, 0), Zeros(shape, BYTE))])
    write_files(tmp_path, dcp_files("release", {"x.mlp.experts.experts.w": stack}, {}, 1 << 30))
    (tmp_path / "release/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    assert_refused(tmp_path, "taken apart")


def test_tensors_past_the_limit(specimen, monkeypatch):
    monkeypatch.setattr("reloom.model.ledger.MAX_TENSORS", 10)
    assert_refused(specimen("hf-gpt2").folder, "limit of 10 tensors")


def test_a_name_past_the_limit(tmp_path):
    save_file({f"layers.{'1' * 5000}.mlp.experts.down_proj": torch.ones(1)}, tmp_path / "model.safetensors")
    assert_refused(tmp_path, "limit of 1,024 characters")


@pytest.mark.parametrize("content", ["[]", '{"format_version": 1, "config": 3}', '{"a": 1, "a": 1}', "{"])
def test_a_damaged_report(content, copy_of):
    ((folder := copy_of("hf-gpt2")) / "reloom.json").write_text(content)
    assert_refused(folder, "reloom.json (is not|should hold|has the key)")


@pytest.mark.parametrize("name", ["../{}", "{root}/{}", "x/../../{}", "..\\{}"])
@pytest.mark.parametrize("layout", ["hf-bert", "paddle-llama-fused-bf16"])
def test_an_index_that_names_a_file_outside(layout, name, copy_of, tmp_path):
    folder = copy_of(layout)
    last = max(folder.glob("*.safetensors"))
    last.rename(tmp_path / last.name)
    index = folder / "model.safetensors.index.json"
    index.write_text(
        index.read_text().replace(f'"{last.name}"', json.dumps(name.format(last.name, root=tmp_path)))
    )
    assert_refused(folder, "leads out")


@pytest.mark.parametrize("name", ["../outside/{}", "{root}/outside/{}"])
@pytest.mark.parametrize(
    ("layout", "tracker", "inner"),
    [
        ("megatron-llama-dist-v019", "latest_checkpointed_iteration.txt", "iter_0000010"),
        ("deepspeed-zero2-bert", "latest", "global_step2"),
        ("libai-mt5-file", "last_checkpoint", "model_final"),
    ],
)
def test_a_tracker_that_names_a_folder_outside(layout, tracker, inner, name, copy_of, tmp_path):
    shutil.copytree(folder := copy_of(layout), tmp_path / "outside")
    (folder / tracker).write_text(name.format(inner, root=tmp_path))
    assert_refused(folder, "leads out|should hold an iteration|holds no checkpoint")


def test_tensorflows_tracker_is_followed_only_inside_the_folder(copy_of, tmp_path):
    folder = copy_of("tf-bert-partitioned")
    for file in folder.glob("model.ckpt-0.*"):
        shutil.copy(file, tmp_path / file.name.replace("model", "outside"))
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{tmp_path}/outside.ckpt-0"')
    assert_refused(folder, "'outside.ckpt-0', which is missing")


def test_a_pipe_in_place_of_a_shard_is_not_waited_on(copy_of):
    last = max((folder := copy_of("hf-bert")).glob("*.safetensors"))
    last.unlink()
    os.mkfifo(last)
    assert_refused(folder, "not a regular file")


@pytest.mark.parametrize(
    "layout",
    [
        "hf-gpt2",
        "megatron-llama-dist-v019",
        "megatron-gpt2-precore-tp2",
        "deepspeed-zero3-gpt2",
        "tf-bert-partitioned",
        "paddle-ernie",
        "libai-t5",
        "libai-mt5-file",
    ],
)
def test_a_source_that_shrinks_after_it_was_opened(layout, copy_of, tmp_path, monkeypatch):
    folder = copy_of(layout)

    def plan_and_shrink(*arguments):
        planned = plan_conversion(*arguments)
        for file in filter(os.path.isfile, folder.rglob("*")):
            os.truncate(file, file.stat().st_size // 2)
        return planned

    monkeypatch.setattr("reloom.conversion.convert.plan_conversion", plan_and_shrink)
    with pytest.raises(ReloomError, match="cut short"):
        reloom.convert(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
