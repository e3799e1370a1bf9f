"""`verify` names the first stage that diverges, and says what it ran."""

import json

import pytest
import torch

import reloom
from reloom import ReloomError
from reloom.live import verify as verifying
from reloom.live.memory import available_bytes
from tests.files import editing_json, editing_tensors
from tests.models import ENCODER, randomised, saved
from tests.proving.cases import checkpoint, run


@pytest.mark.parametrize(
    ("recipe", "name", "stage"),
    [
        ("llama-tied", "model.embed_tokens.weight", "embeddings"),
        ("llama", "model.layers.10.self_attn.k_proj.weight", "layer 10"),
        ("llama-tied", "model.layers.3.mlp.up_proj.weight", "layer 3"),
        ("llama-tied", "model.norm.weight", "final state"),
        ("qwen2", "lm_head.weight", "logits"),
        ("mixtral", "model.layers.2.block_sparse_moe.experts.11.w2.weight", "layer 2"),
        ("bert", "bert.embeddings.token_type_embeddings.weight", "embeddings"),
        ("bert", "bert.pooler.dense.weight", "seq_relationship_logits"),
    ],
)
def test_the_stage_of_a_wrong_weight_is_the_first_to_diverge(recipe, name, stage, altering):
    with altering(recipe) as (a, b, tensors):
        tensors[name] = tensors[name].flip(0)
    result = reloom.verify(a, b)
    assert (result.equal, result.first_divergence) == (False, stage)
    before = result.stages[: [found.name for found in result.stages].index(stage)]
    assert all(found.largest_error == 0 for found in before)


def test_both_stacks_of_an_encoder_decoder_are_traced(tmp_path):
    source = checkpoint("libai-t5")
    reloom.convert(source, tmp_path / "out")
    with editing_tensors(tmp_path / "out") as tensors:
        tensors["decoder.block.1.layer.1.EncDecAttention.v.weight"] *= 2
    result = reloom.verify(source, tmp_path / "out")
    assert result.first_divergence == "decoder layer 1"
    assert result.stages[0].name == "encoder embeddings"


def test_a_wrong_setting_diverges(twins):
    result = reloom.verify(*twins(), for_b={"set": {"rope_theta": 50.0}})
    assert (result.first_divergence, [setting.name for setting in result.settings]) == (
        "layer 0",
        ["rope_theta"],
    )


def test_a_setting_that_the_input_does_not_reach_is_a_warning(twins):
    a, b = twins("mistral")
    result = reloom.verify(a, b, tokens=4, for_b={"set": {"sliding_window": 9}})
    assert result.equal and "differ in window" in result.warnings[0]
    assert not reloom.verify(a, b, for_b={"set": {"sliding_window": 9}}).equal


def test_nan_on_both_sides_proves_nothing(altering):
    with altering() as (_, b, tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    result = reloom.verify(b, b)
    assert (result.first_divergence, result.stages[2].problem) == ("layer 1", "NaN in A and B")


def test_a_missing_layer_diverges(hf_folder, tmp_path):
    result = reloom.verify(hf_folder("qwen2"), saved(tmp_path / "b", "qwen2", num_hidden_layers=3), atol=1e9)
    assert [(s.name, s.problem) for s in result.stages if s.diverges] == [("layer 3", "only in A")]


def test_rows_of_padding_are_left_out_with_a_warning(altering):
    with altering() as (a, b, tensors), editing_json(b / "config.json") as config:
        name, config["vocab_size"] = "model.embed_tokens.weight", 128
        tensors[name] = torch.cat([tensors[name], torch.zeros(27, 24)])
    result = reloom.verify(a, b)
    assert result.equal and "only the first 101 tokens" in result.warnings[0]


def test_a_cast_agrees_when_both_run_in_the_narrower_dtype(hf_folder, tmp_path):
    source = hf_folder("llama-tied")
    reloom.convert(source, tmp_path / "out", "megatron", dtype="bf16")
    assert not reloom.verify(source, tmp_path / "out").equal
    assert reloom.verify(source, tmp_path / "out", dtype="bf16", atol=0).equal


def test_a_model_with_no_table(tmp_path):
    model = randomised("RobertaForMaskedLM", **ENCODER)
    model.save_pretrained(tmp_path / "a")
    model.roberta.encoder.layer[2].output.dense.bias.data[0] += 1
    model.save_pretrained(tmp_path / "b")
    assert reloom.open(tmp_path / "a").architecture is None
    assert reloom.verify(tmp_path / "a", tmp_path / "b").first_divergence == "layer 2"


def test_a_model_that_takes_no_tokens_is_refused(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    randomised("ViTModel", **sizes).save_pretrained(tmp_path)
    with pytest.raises(ReloomError, match=r"verify feeds tokens.*reloom diff"):
        reloom.verify(tmp_path, tmp_path)


def test_too_long_an_input_is_refused(twins):
    with pytest.raises(ReloomError, match="GPT2LMHeadModel failed on 49 tokens"):
        reloom.verify(*twins("gpt2"), tokens=49)


def test_a_model_that_does_not_fit_is_refused_before_it_is_loaded(twins, monkeypatch, capsys):
    monkeypatch.setattr(verifying, "available_bytes", lambda: 100_000)
    monkeypatch.setattr(verifying, "build", None)
    code, _, err = run(capsys, "verify", *twins())
    assert code == 2 and "100.0 kB is available. Use `reloom diff`" in err


@pytest.mark.parametrize(
    ("groups", "folder", "files"),
    [
        (
            "0::/job/step",
            "job",
            {"memory.max": 900, "memory.current": 500, "memory.stat": "inactive_file 30"},
        ),
        (
            "2:cpu:/\n1:memory:/job",
            "memory/job",
            {
                "memory.limit_in_bytes": 900,
                "memory.usage_in_bytes": 500,
                "memory.stat": "total_inactive_file 30",
            },
        ),
    ],
)
def test_a_containers_limit_counts(groups, folder, files, tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal: 9 kB\nMemAvailable: 2 kB\n")
    (tmp_path / "proc/self/cgroup").write_text(groups)
    assert available_bytes(tmp_path) == 2048
    (tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "sys/fs/cgroup" / folder / name).write_text(f"{content}\n")
    assert available_bytes(tmp_path) == 430


def test_the_command_draws_a_chart_and_says_what_ran(altering, capsys):
    with altering() as (a, b, tensors):
        tensors["model.layers.2.mlp.up_proj.weight"] *= 1.01
    code, out, _ = run(capsys, "verify", a, b)
    rows = {line.split("  ")[1]: line for line in out.splitlines() if "|" in line}
    assert code == 1 and "diverge, first at layer 2" in out
    assert "#" not in rows["layer 1"] and "####" in rows["layer 2"] and "first to diverge" in rows["layer 2"]
    assert (
        "ran them as LlamaForCausalLM on the CPU, in float32, on 64 random tokens. No other framework" in out
    )
    code, out, _ = run(capsys, "verify", a, b, "--atol", "1", "--json")
    assert (code, json.loads(out)["first_divergence"], len(json.loads(out)["stages"])) == (0, None, 7)
