"""What `diff` counts as a difference, and how the command says so."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import reloom
from reloom import ReloomError
from tests.files import editing_json, editing_tensors, tensors_in
from tests.models import build, saved
from tests.proving.cases import checkpoint, run

NORM, DOWN = "model.norm.weight", "model.layers.2.mlp.down_proj.weight"


@pytest.fixture
def pair(tmp_path):
    """Two models with no table, of one tensor each."""

    def of(*tensors):
        for letter, tensor in zip("ab", tensors, strict=True):
            (tmp_path / letter).mkdir()
            (tmp_path / letter / "config.json").write_text('{"model_type": "novel"}')
            save_file({"t": tensor}, tmp_path / letter / "model.safetensors")
        return tmp_path / "a", tmp_path / "b"

    return of


def test_count_largest_error_and_first_position(altering):
    with altering() as (a, b, tensors):
        before = tensors[DOWN][5, 7].item()
        tensors[DOWN][5, 7] += 0.5
        tensors[DOWN][20, 1] -= 2
    result = reloom.diff(a, b)
    [found] = result.tensors
    assert (found.name, found.stored_as) == ("layers.2.mlp.down.weight", ((DOWN,), (DOWN,)))
    assert (found.count, found.first_position, found.largest_error) == (2, (5, 7), pytest.approx(2))
    assert found.first_values == pytest.approx((before, before + 0.5))
    assert reloom.diff(a, b, atol=1).tensors[0].first_position == (20, 1)
    assert reloom.diff(a, b, atol=2.001).equal
    with pytest.raises(TypeError, match="equal"):
        bool(result)


NAN, INF, T = torch.nan, torch.inf, torch.tensor


@pytest.mark.parametrize(
    ("left", "right", "options", "count"),
    [
        (T([NAN, INF, 0.0]), T([NAN, INF, -0.0]), {}, 0),
        (T([NAN, INF, INF, 1.0]), T([1.0, -INF, 1.0, INF]), {"atol": 1e30, "rtol": 1e30}, 4),
        (T([101.0, 1.02, 0.0]), T([100.0, 1.0, 0.0]), {"rtol": 0.011}, 1),
        (T([1.5, -3.0]).bfloat16(), T([1.5, -3.0]).half(), {}, 0),
        (T([1.0]), T([1 + 1e-12], dtype=torch.float64), {}, 1),
        (T([2**60, 5]), T([2**60 + 1, 5]), {}, 1),
        (T([1, 200], dtype=torch.uint8), T([2, 200]), {}, 1),
        (T([True, False]), T([True, True]), {}, 1),
        (T(1.0), T(2.0), {}, 1),
        (T([3e38]), T([-3e38]), {"atol": 1.0}, 1),
        (torch.empty(0, 3), torch.empty(0, 3).half(), {}, 0),
        (T([[[1.0, 2.0]], [[3.0, 4.0]]]), T([[[1.0, 2.0]], [[3.0, 5.0]]]), {}, 1),
    ],
)
def test_which_values_agree(left, right, options, count, pair):
    result = reloom.diff(*pair(left, right), **options)
    assert (sum(tensor.count for tensor in result.tensors), result.equal) == (count, not count)
    json.dumps(result.as_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("edit", "name", "arithmetic"),
    [
        ({"rms_norm_eps": 1e-3}, "norm_eps", True),
        ({"hidden_act": "gelu"}, "activation", True),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}, "rope_theta", True),
        ({"eos_token_id": 9}, "eos_token_id", False),
        ({"max_position_embeddings": 99}, "max_positions", False),
    ],
)
def test_only_settings_that_change_the_arithmetic_fail(edit, name, arithmetic, twins):
    a, b = twins()
    with editing_json(b / "config.json") as config:
        config |= edit
    result = reloom.diff(a, b)
    assert [(setting.name, setting.arithmetic) for setting in result.settings] == [(name, arithmetic)]
    assert (result.equal, result.tensors) == (not arithmetic, [])


def test_with_no_table_an_unknown_setting_may_change_the_arithmetic(pair):
    a, b = pair(T([1.0]), T([1.0]))
    assert reloom.diff(a, b, for_b={"set": {"attention_dropout": 0.1, "transformers_version": "9"}}).equal
    assert not reloom.diff(a, b, for_b={"set": {"logit_scale": 2}}).equal


def test_a_stored_copy_of_a_tied_head_is_no_difference(twins):
    a, b = twins()
    torch.save(build("llama-tied").state_dict(), b / "pytorch_model.bin")
    (b / "model.safetensors").unlink()
    assert reloom.diff(a, b).equal
    assert reloom.diff(a, b, set={"model_type": "novel"}).equal


@pytest.mark.parametrize("shift", [0, 1])
def test_an_untied_head_is_compared_with_the_tied_one(shift, altering):
    with altering() as (a, b, tensors), editing_json(b / "config.json") as config:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + shift
        config["tie_word_embeddings"] = False
    result = reloom.diff(a, b)
    assert (len(result.tensors), result.only_in_b) == (shift, [])
    assert [setting.name for setting in result.settings] == ["tied"]


def test_lost_and_extra_tensors_are_listed(altering):
    with altering() as (a, b, tensors):
        tensors["model.extra"] = tensors.pop(NORM)
    result = reloom.diff(a, b)
    assert (result.equal, result.only_in_a, result.only_in_b) == (False, [NORM], ["model.extra"])
    assert "B is compared by name" in result.warnings[0]


def test_a_bare_model_is_compared_with_the_body_of_a_headed_one(hf_folder, tmp_path):
    build("qwen2").model.save_pretrained(tmp_path / "bare")
    headed = hf_folder("qwen2")
    for options in ({}, {"set": {"model_type": "novel"}}):
        result = reloom.diff(tmp_path / "bare", headed, **options)
        assert (result.equal, result.tensors, result.only_in_a, len(result.only_in_b)) == (False, [], [], 1)


def test_fp8_weights_equal_their_dequantised_conversion(twins, tmp_path):
    a, _ = twins()
    with editing_tensors(a) as tensors, editing_json(a / "config.json") as config:
        tensors[DOWN] = tensors[DOWN].to(torch.float8_e4m3fn)
        tensors[f"{DOWN}_scale_inv"] = torch.rand(2, 3) + 0.5
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    reloom.convert(a, tmp_path / "out", dtype="fp32", check=True)
    assert reloom.diff(a, tmp_path / "out").equal
    assert tensors_in(tmp_path / "out")[DOWN].dtype == torch.float32


def test_the_command_on_equal_models(capsys, tmp_path):
    source = checkpoint("megatron-llama-legacy-tp2")
    reloom.convert(source, tmp_path / "out")
    code, out, _ = run(capsys, "diff", source, tmp_path / "out")
    assert code == 0 and "Equal: all 21 tensors have the same values; 35 stored checksums" in out


def test_the_command_on_different_models(altering, capsys):
    with altering("llama") as (a, b, tensors), editing_json(b / "config.json") as config:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}
        config["rms_norm_eps"] = 0.5
    code, out, _ = run(capsys, "diff", a, b)
    assert code == 1 and out.endswith("Different: 111 of 111 tensors, 1 setting.\n")
    assert out.count("B is A rounded to bfloat16") == 20 and "and 91 more" in out
    assert run(capsys, "diff", a, b, "--all")[1].count("B is A rounded") == 111
    code, out, _ = run(capsys, "diff", a, b, "--rtol", "0.004", "--set", "b:rms_norm_eps=1e-4", "--json")
    assert (code, json.loads(out)["equal"], json.loads(out)["other_dtype"]) == (0, True, 111)


def test_an_option_for_both_sides_warns_that_it_hides_a_difference(twins, capsys):
    code, _, err = run(capsys, "diff", *twins(), "--set", "rms_norm_eps=1e-3")
    assert code == 0 and "--set overrides both" in err


def test_drop_needs_to_match_on_one_side_only(altering):
    with altering() as (a, b, tensors):
        tensors["value_head.weight"] = torch.ones(3)
    result = reloom.diff(a, b, drop="value_head.*")
    assert result.equal and list(result.b.left_out) == ["value_head.weight"]


def test_names_with_control_characters_print_as_text(altering, capsys):
    with altering() as (a, b, tensors):
        tensors["[red]\x1b[2J\nEqual"] = torch.ones(1)
    _, out, err = run(capsys, "diff", a, b)
    assert r"Only in B: [red]\x1b[2J\nEqual" in out and "\x1b" not in out + err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--atol", "-1"], "--atol must be a finite number"),
        (["--rtol", "nan"], "--rtol must be a finite number"),
        (["--drop", "nothing*"], "matches no tensor of A or B"),
        (["--from", "hf", "--from", "megatron"], "--from is given twice"),
        (["--from", "b:megatron"], "B: "),
        (["--set", "a:no_such_key=1"], "A: --set no_such_key"),
        (["--workers", "0"], "--workers must be"),
    ],
)
def test_refusals(flags, message, twins, capsys):
    code, out, err = run(capsys, "diff", *twins(), *flags)
    assert (code, out) == (2, "") and message in err


def test_an_unknown_keyword_for_one_side_is_refused(twins):
    with pytest.raises(ReloomError, match="not sett"):
        reloom.diff(*twins(), for_a={"sett": {}})


def test_diff_needs_no_torch_and_verify_says_that_it_does(tmp_path):
    folder = saved(tmp_path / "model", "llama-tied")
    script = "import sys; sys.modules['torch'] = None; from reloom.cli.main import main; main()"
    diff, verify = (
        subprocess.run([sys.executable, "-c", script, name, folder, folder], capture_output=True, text=True)
        for name in ("diff", "verify")
    )
    assert (diff.returncode, verify.returncode) == (0, 2)
    assert "verify needs torch" in verify.stderr and "Traceback" not in verify.stderr


def test_the_length_that_phi3_states_at_the_top_of_its_config(tmp_path):
    source = saved(tmp_path / "hf", "phi3", hidden_size=32)
    with editing_json(source / "config.json") as config:
        del config["rope_parameters"]
        scaling = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 4.0]}
        config |= {"rope_scaling": scaling, "original_max_position_embeddings": 16}
    reloom.convert(source, tmp_path / "gguf", "gguf", check=True)
    assert reloom.diff(source, tmp_path / "gguf").equal
    assert not reloom.diff(source, source, for_b={"set": {"original_max_position_embeddings": 32}}).equal
