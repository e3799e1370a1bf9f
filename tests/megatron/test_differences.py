"""What Megatron computes otherwise is refused, unless it stays in Megatron or is below bfloat16's rounding."""

import shutil

import pytest
import torch

import reloom
from reloom.layouts.megatron.settings.caveats import NEGLIGIBLE_EPS
from tests.differences import differs
from tests.files import editing_json, tensors_in
from tests.megatron.runs import assert_holds, edit_files, editing_file, rank_files, set_args, written
from tests.megatron.test_other_tools import edited_golden
from tests.models import LLAMA3, loaded, saved
from tests.peft_adapters.test_merging import EXPERTS, adapted
from tests.state.cases import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")

SECRETS = {
    "aws_secret_access_key": "hunter2-key",
    "our_tracker": "https://me:hunter2@tracker.example/run",
    "our_scale_table": "/home/hunter2/table.json",
    "data_path": ["/home/hunter2/data"],
}


def is_within_bfloat16(found, wanted):
    rounding = (wanted.bfloat16().float() - wanted).norm()
    return (found - wanted).norm() < rounding


@pytest.mark.parametrize("spread", [0.5, 1, 3])
def test_the_two_gelus_are_within_bfloat16s_rounding(spread):
    inputs = spread * torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    exact = torch.nn.functional.gelu(inputs)
    assert is_within_bfloat16(torch.nn.functional.gelu(inputs, approximate="tanh"), exact)
    assert not is_within_bfloat16(inputs * torch.sigmoid(1.702 * inputs), exact)  # This is the control.


@pytest.mark.parametrize("spread", [0.06, 1])
def test_so_are_two_epsilons_that_are_only_noted(spread):
    inputs = spread * torch.randn(200, 512, generator=torch.Generator().manual_seed(0))
    wanted, near, far = (torch.rms_norm(inputs, [512], eps=1e-6 + more) for more in (0, NEGLIGIBLE_EPS, 0.01))
    assert is_within_bfloat16(near, wanted) and not is_within_bfloat16(far, wanted)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("glm4_moe_lite", {"rms_norm_eps": 1e-3}), ("gemma2", {"rms_norm_eps": 1e-3})],
)
def test_a_wider_gap_is_refused_each_way_but_not_within_megatron(recipe, settings, hf_folder, tmp_path):
    source = hf_folder(recipe)
    assert "epsilon" in differs(source, "framework-gap", "megatron", set=settings)
    reloom.convert(source, run := tmp_path / "run", "megatron", set=settings, accept=["framework-gap"])
    differs(run, "framework-gap")
    assert not reloom.convert(run, tmp_path / "resharded", "megatron", tp=2, check=True).accepted


def test_berts_other_gelu_is_a_note_each_way(tmp_path):
    source = saved(tmp_path / "hf", "megatron-bert", hidden_act="gelu_new")
    [note] = reloom.convert(source, tmp_path / "run", "megatron").warnings
    assert "exact GELU in its LM head" in note and assert_holds(tmp_path / "run", source).warnings == [note]


def test_an_experts_capacity_stays_within_megatron(hf_folder, tmp_path):
    set_args(
        run := written(hf_folder("mixtral")), moe_expert_capacity_factor=1.5, moe_token_drop_policy="position"
    )
    assert "dropped tokens" in differs(run, "framework-gap")
    flags = reloom.convert(run, tmp_path / "resharded", "megatron", ep=2).load_command
    assert "--moe-expert-capacity-factor 1.5 --moe-token-drop-policy position" in flags


@pytest.mark.parametrize(
    ("scaling", "release", "mark"),
    [
        (LLAMA3 | {"factor": 32.0}, "0.21", "rmsnorm_weight_decay_mult"),
        ({"rope_type": "linear", "factor": 4.0}, "0.19", "null_tokenizer_eod_id"),
    ],
)
def test_a_rope_flag_that_the_runs_release_may_have_ignored(scaling, release, mark, tmp_path):
    source, run = saved(tmp_path / "hf", "llama-tied", rope_scaling=scaling), tmp_path / "run"
    [note] = reloom.convert(source, run, "megatron").warnings
    assert f"Megatron-LM {release} or later" in note
    set_args(run, seed=1234)  # A run that Megatron-LM trained has one.
    assert f"before {release} ignores" in differs(run, "framework-gap")
    assert not reloom.convert(run, tmp_path / "resharded", "megatron", tp=2).accepted
    assert_holds(run, source, set={"rope_scaling": scaling})
    set_args(run, **{mark: None})
    assert not reloom.convert(run, tmp_path / "later").accepted


def test_latent_attention_without_a_query_rank_is_written_for_a_builder_that_is_right(hf_folder, tmp_path):
    source = hf_folder("deepseek_v3-direct")
    report = reloom.convert(source, run := tmp_path / "run", "megatron")
    assert not report.load_flags
    assert "get_deepseek_decoder_block_spec" in (run / "iter_0000000/run_config.yaml").read_text()
    assert "--for bridge" in differs(source, "stock-builder", "megatron", for_="megatron-lm")
    differs(source, "stock-builder", "megatron-legacy")
    assert not reloom.convert(run, tmp_path / "ranks", "megatron-legacy").accepted


def test_latent_attention_in_the_local_spec(hf_folder):
    assert "Leave out --impl" in differs(hf_folder("deepseek_v3"), "stock-builder", "megatron", impl="local")


@pytest.mark.parametrize("is_centred", [True, False])
def test_the_form_of_norms_that_no_args_record_must_be_given(is_centred, hf_folder):
    source = hf_folder("qwen3_5_text")
    edit_files(run := written(source, "megatron"), lambda content: content.pop("args"))
    assert "--set layernorm_zero_centered_gamma=" in differs(run, "guessed-setting", config=source)
    found = dict(reloom.stream(run, config=source, set={"layernorm_zero_centered_gamma": is_centred}))
    torch.testing.assert_close(
        found["model.norm.weight"], tensors_in(source)["model.norm.weight"] - int(not is_centred)
    )


def test_ranks_with_the_same_experts(hf_folder, tmp_path):
    shutil.copyfile(*rank_files(run := written(hf_folder("mixtral"), ep=2)))
    assert "mp_rank_00_001 has the same experts" in differs(run, "mixed-files")
    assert str(tmp_path) not in str(reloom.convert(run, tmp_path / "out", accept=["mixed-files"]).warnings)


def test_a_dropout_that_megatron_lacks_matters_only_to_a_run_that_goes_on(tmp_path):
    source, settings = checkpoint("state-trainer-llama"), {"embd_pdrop": 0.3}
    shutil.copytree(source, source := tmp_path / "run")
    with editing_json(source / "config.json") as config:
        config |= settings
    resuming = {"optimizer": True, "global_batch_size": 4}
    assert "--set embd_pdrop=0.0" in differs(source, "training-setting", "megatron", **resuming)
    assert not reloom.convert(
        source, tmp_path / "state", "megatron", set={"embd_pdrop": 0.0}, **resuming
    ).accepted
    assert not reloom.convert(source, tmp_path / "weights", "megatron").accepted


def test_a_forks_placeholder_for_the_vocabulary(tmp_path):
    fork = {"tokenizer_type": "NullTokenizer", "vocab_size": -1, "patch_tokenizer_type": "Qwen2Tokenizer"}
    run = edited_golden("qwen2-legacy-tp2", tmp_path, lambda content: vars(content["args"]).update(fork))
    assert reloom.convert(run, tmp_path / "set", set={"vocab_size": 107}).config["vocab_size"] == 107
    assert reloom.convert(run, tmp_path / "all").config["vocab_size"] > 107


@pytest.mark.parametrize(
    ("to", "options"),
    [
        ("hf", {}),
        ("megatron-legacy", {}),
        ("megatron", {"for_": "bridge"}),
        ("dcp", {}),
        ("deepspeed-universal", {}),
    ],
)
def test_no_value_of_an_unknown_arg_reaches_a_remark_or_a_file(to, options, hf_folder, tmp_path):
    set_args(run := written(hf_folder("llama-tied")), **SECRETS)
    message = differs(run, "fork-setting", to, **options)
    assert "our_tracker, our_scale_table." in message and "hunter2" not in message
    reloom.convert(run, out := tmp_path / "out", to, accept=["fork-setting"], **options)
    content = b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert b"hunter2" not in content and str(tmp_path).encode() not in content


def test_an_adapter_of_experts_depends_on_bridges_sharding(hf_folder, tmp_path):
    base, run = hf_folder("qwen3_moe"), tmp_path / "run"
    adapted(tmp_path, loaded(base), target_modules=["o_proj"], target_parameters=EXPERTS, r=4)
    assert "ETP 1" in differs(tmp_path / "adapter", "stock-builder", "megatron-lora", base=base)
    alpha = reloom.convert(
        tmp_path / "adapter", run, "megatron-lora", base=base, accept=["stock-builder"]
    ).details
    (run / "iter_0000000/run_config.yaml").unlink()
    given = {"lora_alpha": alpha["alpha"]}
    assert "--set tensor_model_parallel_size=" in differs(run, "guessed-setting", base=base, set=given)
    reloom.convert(run, tmp_path / "merged", base=base, set=given | {"tensor_model_parallel_size": 1})


def test_an_adapter_that_was_trained_with_another_rope_than_its_base_has(hf_folder, tmp_path):
    base, run = hf_folder("qwen3"), tmp_path / "lora"
    adapted(tmp_path, loaded(base), target_modules=["o_proj"])
    reloom.convert(tmp_path / "adapter", run, "megatron-lora", base=base, for_="ms-swift")
    with editing_file(written(base, "megatron") / "release/common.pt") as whole:
        set_args(run, **vars(whole["args"]) | {"rotary_base": 777})
    assert "rope_theta is 777.0 in the run" in differs(run, "base-settings", base=base)
    assert (
        reloom.convert(run, tmp_path / "merged", base=base, set={"rope_theta": 777.0}).config["rope_theta"]
        == 777
    )


@pytest.mark.parametrize("who", ["bridge", "ms-swift"])
def test_an_adapters_files_do_not_say_where_its_base_lies(who, hf_folder, tmp_path):
    base = hf_folder("qwen3")
    adapted(tmp_path, loaded(base), target_modules=["o_proj"])
    reloom.convert(tmp_path / "adapter", run := tmp_path / "lora", "megatron-lora", base=base, for_=who)
    assert not [
        file for file in run.rglob("*") if file.is_file() and str(tmp_path).encode() in file.read_bytes()
    ]
