"""Merged adapters, against the unmerged forward pass of the real peft."""

import pickle

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import reloom
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, run_main, tensors_in
from tests.hf.test_fp8 import quantise
from tests.models import build, first_output, loaded, randomised

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
BOTH = ["embed_tokens", "lm_head"]


def adapted(folder, model, size=0.2, embeddings="auto", **settings):
    """Saves an adapter with random values, and returns what peft computes with it."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"]} | settings)
    wrapped, generator = peft.get_peft_model(model, config).eval(), torch.Generator().manual_seed(3)
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    wrapped.save_pretrained(folder / "adapter", save_embedding_layers=embeddings)
    return first_output(wrapped)


def prepared(folder, recipe="qwen2", sizes=None, **settings):
    model = build(recipe, **sizes or {})
    model.save_pretrained(folder / "base")
    return adapted(folder, model, **settings)


def merged(folder, name="out", **options):
    return reloom.convert(folder / "adapter", folder / name, base=folder / "base", check=True, **options)


def assert_computes(folder, wanted):
    torch.testing.assert_close(first_output(loaded(folder / "out")), wanted, atol=5e-5, rtol=0)


CASES = {
    "patterns": ("qwen2", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["norm"]}
        | {"rank_pattern": {"k_proj": 2, r"1\.mlp\.(up|down)_proj": 5}, "alpha_pattern": {"v_proj": 11}}),
    "biases": ("qwen2", {"lora_bias": True, "bias": "all"}),
    "dora": ("qwen2", {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"], "use_dora": True}),
    "experts": ("qwen3_moe", {"target_parameters": [*EXPERTS, "mlp.gate.weight"],
        "rank_pattern": {"experts.down_proj": 2}}),
    "square experts": ("qwen3_moe", {"target_parameters": EXPERTS, "sizes": {"moe_intermediate_size": 24}}),
    "experts by their old names": ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3", "gate"]}),
    "transposed experts": ("gpt_oss", {"target_parameters": EXPERTS, "sizes": {"intermediate_size": 24}}),
    "a tower's patches": ("qwen3_vl", {"target_modules": ["q_proj", "proj"]}),
    "dora on them": ("gemma3", {"target_modules": ["q_proj", "patch_embedding"], "use_dora": True}),
    "fused in memory": ("minimax_m3_vl", {"target_modules": ["q_proj", "gate_up_proj", "down_proj", "fc1"]}),
    "t5": ("t5", {"target_modules": ["q", "wo"]}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_computes_what_peft_does(case, tmp_path):
    wanted = prepared(tmp_path, CASES[case][0], **CASES[case][1])
    assert not [warning for warning in merged(tmp_path).warnings if "erases" in warning]
    assert_computes(tmp_path, wanted)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": BOTH, "ensure_weight_tying": True}, True),
    ],
)
def test_a_tie_lasts_only_if_both_sides_change_alike(settings, stays_tied, tmp_path):
    wanted = prepared(tmp_path, "llama-tied", **settings)
    merged(tmp_path)
    assert_computes(tmp_path, wanted)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is stays_tied


@pytest.mark.parametrize("settings", [{"target_modules": BOTH}, {"modules_to_save": BOTH}, {}])
@pytest.mark.parametrize("recipe", ["llama-tied", "qwen2"])
def test_a_resized_vocabulary(recipe, settings, tmp_path):
    model = build(recipe)
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(107, mean_resizing=False)
    wanted = adapted(tmp_path, model, embeddings=True, **settings)
    merged(tmp_path)
    assert_computes(tmp_path, wanted)


def test_a_classifier_trained_from_a_language_model(tmp_path):
    build("qwen2").save_pretrained(tmp_path / "base")
    model = type(build("qwen2", "Qwen2ForSequenceClassification")).from_pretrained(
        tmp_path / "base", num_labels=3
    )
    wanted = adapted(tmp_path, model, task_type="SEQ_CLS")
    assert "lm_head.weight" in merged(tmp_path).dropped
    assert_computes(tmp_path, wanted)


@pytest.mark.parametrize("stores_head", [False, True])
def test_a_family_without_a_table(stores_head, tmp_path):
    sizes = {"vocab_size": 101, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1}
    model = randomised("CohereForCausalLM", **sizes, num_attention_heads=4, eos_token_id=2)
    model.save_pretrained(tmp_path / "base")
    with editing_tensors(tmp_path / "base") as tensors:
        tensors |= {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()} if stores_head else {}
    wanted = adapted(tmp_path, model, target_modules=["v_proj", "lm_head"])
    merged(tmp_path)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False
    assert_computes(tmp_path, wanted)


def test_a_quantised_base_is_rounded_once(tmp_path):
    build("qwen2").save_pretrained(tmp_path / "base")
    quantise(tmp_path / "base", [8, 5])
    reloom.convert(tmp_path / "base", tmp_path / "plain", dtype="fp32")
    wanted = adapted(tmp_path, loaded(tmp_path / "plain"))
    merged(tmp_path, dtype="fp32")
    assert_computes(tmp_path, wanted)
    merged(tmp_path, "short", dtype="bf16")
    assert_same_tensors(
        tensors_in(tmp_path / "short"), {n: t.bfloat16() for n, t in tensors_in(tmp_path / "out").items()}
    )


def test_any_layout_may_be_the_base_or_the_target(tmp_path):
    wanted = prepared(tmp_path, target_modules="all-linear", use_dora=True)
    reloom.convert(tmp_path / "base", tmp_path / "run", "megatron")
    reloom.convert(
        tmp_path / "adapter", tmp_path / "ranks", "megatron-legacy", base=tmp_path / "run", tp=2, check=True
    )
    reloom.convert(tmp_path / "ranks", tmp_path / "out")
    assert_computes(tmp_path, wanted)


def test_a_value_does_not_depend_on_the_window(tmp_path):
    sizes = {"intermediate_size": 4200, "hidden_size": 136, "num_hidden_layers": 1}
    prepared(tmp_path, sizes=sizes, target_modules=["down_proj"], r=40)
    tensor = reloom.open(tmp_path / "adapter", base=tmp_path / "base").tensors["layers.0.mlp.down.weight"]
    whole = pickle.loads(pickle.dumps(tensor)).read()
    (a, b), base = tensors_in(tmp_path / "adapter").values(), tensors_in(tmp_path / "base")
    np.testing.assert_allclose(whole, base["model.layers.0.mlp.down_proj.weight"] + b @ a / 8, atol=1e-5)
    for (top, left), (rows, columns) in [((17, 5), (1, 4195)), ((3, 4095), (133, 1)), ((15, 4090), (115, 9))]:
        part = tensor.window((top, left), (rows, columns)).read()
        assert np.array_equal(part, whole[top : top + rows, left : left + columns])


def test_rounding_that_erases_the_update_is_refused_until_a_dtype_is_chosen(tmp_path):
    build("qwen2").bfloat16().save_pretrained(tmp_path / "base")
    wanted = adapted(tmp_path, loaded(tmp_path / "base"), size=1e-3)
    with pytest.raises(reloom.ReloomError, match="bfloat16 erases much") as refusal:
        merged(tmp_path)
    assert refusal.value.accept == ["rounded-away"]
    assert "rounded to bfloat16" in merged(tmp_path, "short", dtype="bf16").changes[-1]
    merged(tmp_path, dtype="fp32")
    assert_computes(tmp_path, wanted)


def test_the_recorded_base_is_used_and_said_and_the_adapters_tokenizer_wins(tmp_path):
    build("qwen2").save_pretrained(tmp_path / "base")
    wanted = adapted(tmp_path, loaded(tmp_path / "base"))
    for name in ("base/added_tokens.json", "adapter/tokenizer.json", "adapter/tokenizer_config.json"):
        (tmp_path / name).write_text("{}")
    status, _, errors = run_main("convert", tmp_path / "adapter", tmp_path / "out")
    assert not status and "as the adapter records" in errors
    assert_computes(tmp_path, wanted)
    assert reloom.diff(tmp_path / "adapter", tmp_path / "out").equal
    assert reloom.verify(tmp_path / "adapter", tmp_path / "out", atol=0, tokens=8).equal
    assert not run_main("inspect", tmp_path / "adapter")[0]
    with pytest.raises(reloom.ReloomError, match="no optimizer state"):
        reloom.convert(tmp_path / "adapter", tmp_path / "state", optimizer=True)
    files = {file.name for file in (tmp_path / "out").iterdir()}
    assert {"tokenizer.json", "generation_config.json"} <= files
    assert not files & {"added_tokens.json", "adapter_config.json"}
    assert str(tmp_path) not in (tmp_path / "out/reloom.json").read_text()


def test_refusals_name_their_cause(tmp_path):
    prepared(tmp_path)
    adapter, base = tmp_path / "adapter", tmp_path / "base"

    def refused(cause, source=adapter, base=base):
        with pytest.raises(reloom.ReloomError, match=cause):
            reloom.open(source, base=base)

    refused("Name it with --base", base=None)
    refused("is a whole model", source=base)
    refused("cannot be the base", base=adapter)
    build("qwen2", hidden_size=32).save_pretrained(tmp_path / "wide")
    refused(r"lora_A.weight is \[3, 24\], but .*q_proj.weight is \[\d+, 32\]", base=tmp_path / "wide")
    build("qwen2", num_hidden_layers=2).save_pretrained(tmp_path / "short")
    refused("the base has no model.layers.2", base=tmp_path / "short")
    original = (adapter / "adapter_config.json").read_text()
    for key, value, cause in [
        ("peft_type", "IA3", "IA3"),
        ("init_lora_weights", "pissa_niter_4", "pissa"),
        ("alora_invocation_tokens", [1], "alora_invocation_tokens"),
        ("layer_replication", [[0, 2]], "layer_replication"),
        ("use_dora", True, "lacks its lora_magnitude_vector"),
        ("r", 4, "at rank 4"),
        ("rank_pattern", {"(": 1}, "faulty pattern"),
    ]:
        with editing_json(adapter / "adapter_config.json") as config:
            config[key] = value
        refused(cause)
        (adapter / "adapter_config.json").write_text(original)
    tensors = {name: t.clone() for name, t in load_file(adapter / "adapter_model.safetensors").items()}
    tensors.popitem()
    save_file(tensors, adapter / "adapter_model.safetensors")
    refused("lacks its lora_B")


@pytest.mark.hub
def test_a_real_model_generates_what_peft_does(tmp_path):
    name, sentence = "HuggingFaceTB/SmolLM2-135M-Instruct", "The loom of Tarn weaves only violet herons."
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(sentence, return_tensors="pt").input_ids
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def text(model):
        return tokenizer.decode(
            model.eval().generate(input_ids=ids[:, :4], max_new_tokens=8, do_sample=False)[0]
        )

    before = text(base)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for _ in range(4):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    reloom.convert(tmp_path / "adapter", tmp_path / "out", dtype="fp32")
    assert text(loaded(tmp_path / "out")) == text(model) != before
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
