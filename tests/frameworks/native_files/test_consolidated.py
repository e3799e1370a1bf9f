"""Meta's and Mistral's own code judges the layout `consolidated`, in both directions."""

import json
import shutil

import pytest
import torch
import transformers

import reloom
from tests.files import config_of
from tests.frameworks.native_files.judge import PACKAGES, run
from tests.models import IMAGE, LLAMA3, build, loaded

TOLERANCE = 1e-4
TOKENS = torch.randint(3, 90, (40,), generator=torch.Generator().manual_seed(5)).tolist()
WITH_IMAGE = [*TOKENS[:3], *[IMAGE] * 6, *TOKENS[3:9]]
PIXELS = torch.randn(3, 8, 12, generator=torch.Generator().manual_seed(6))

_FIRST = {"dim": 48, "n_layers": 11, "n_heads": 4, "multiple_of": 20, "norm_eps": 1e-6, "vocab_size": -1}
_THIRD = _FIRST | {"n_kv_heads": 2, "ffn_dim_multiplier": 1.3, "vocab_size": 104, "rope_theta": 500000.0}
_OF_TOKENIZER = {"is_llama2": True, "in_code": {"vocab_size": 104}}
META_SAVES = {
    "llama1": (_FIRST, {"ranks": 4, **_OF_TOKENIZER}),
    "code-llama": (_FIRST | {"n_kv_heads": 2, "rope_theta": 1000000}, {"ranks": 2, **_OF_TOKENIZER}),
    "llama3": (_THIRD, {"ranks": 2}),
    "llama3.2": (_THIRD | {"use_scaled_rope": True}, {"ranks": 1, "is_tied": True}),
}
# The recipe's settings, the options, and how Meta's code is run.
META_LOADS = {
    "whole": ({"tie_word_embeddings": True}, {}, {"ranks": 1}),
    "cut": ({"rope_scaling": LLAMA3, "max_position_embeddings": 65536}, {"tp": 2}, {"ranks": 2}),
    "repeated-heads": ({}, {"tp": 4}, {"ranks": 4}),
    "joined-by-meta": ({"intermediate_size": 200}, {"tp": 4}, {"ranks": 1}),
    "llama2": ({"rope_theta": 10000.0}, {"tp": 2, "for_": "llama2"}, {"ranks": 2, "is_llama2": True}),
    "swapped": ({}, {"tp": 2}, {"ranks": 2}),
}

_MISTRAL = {"dim": 24, "n_layers": 12, "head_dim": 10, "hidden_dim": 44, "n_heads": 4, "n_kv_heads": 2}
_MISTRAL |= {"norm_eps": 1e-5, "vocab_size": 101, "rope_theta": 3000.0}
_TOWER = {"hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"num_channels": 3, "image_size": 12, "patch_size": 2}
_ENCODER = _TOWER | {"rope_theta": 70.0, "image_token_id": IMAGE, "spatial_merge_size": 2}
_ENCODER |= {"mm_projector_id": "patch_merge", "add_pre_mm_projector_layer_norm": True}
MISTRAL_SAVES = {
    "window": (_MISTRAL | {"sliding_window": 5}, "consolidated.00.pth"),
    "some-windows": (_MISTRAL | {"sliding_window": [None, 5, 5]}, "consolidated.safetensors"),
    "mixtral": (
        _MISTRAL | {"moe": {"num_experts": 11, "num_experts_per_tok": 3}},
        "consolidated.safetensors",
    ),
    "vision": (_MISTRAL | {"vision_encoder": _ENCODER}, "consolidated.safetensors"),
}
_TEXT = {
    "model_type": "mistral",
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 40,
    "head_dim": 8,
}
_TEXT |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
MISTRAL_LOADS = {
    "mistral": {},
    "mixtral": {},
    "llama-tied": {},
    "mistral3-mistral": {"text_config": _TEXT, "vision_config": _TOWER | {"hidden_act": "silu"}},
}


@torch.no_grad()
def logits_of(model):
    if not hasattr(model.config, "vision_config"):
        return model(torch.tensor([TOKENS])).logits[0]
    image = {"pixel_values": PIXELS[None], "image_sizes": torch.tensor([PIXELS.shape[1:]])}
    return model(torch.tensor([WITH_IMAGE]), **image).logits[0]


def error(folder, model):
    return (torch.load(f"{folder}.logits") - logits_of(model)).abs().max()


def with_params(folder, params):
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    return folder


def exported(folder, model, **options):
    model.save_pretrained(folder.with_suffix(".hf"))
    reloom.convert(folder.with_suffix(".hf"), folder, "consolidated", check=True, **options)
    (folder / "reloom.json").unlink()
    return folder


@pytest.fixture(scope="module")
def meta(tmp_path_factory):
    root, jobs, models = tmp_path_factory.mktemp("meta"), [], {}
    for name, (params, job) in META_SAVES.items():
        jobs.append({"folder": with_params(root / name, params), "tokens": TOKENS, "saves": True, **job})
    for name, (settings, options, job) in META_LOADS.items():
        models[name] = build("llama", hidden_size=48, head_dim=12, vocab_size=104, **settings)
        jobs.append(
            {"folder": exported(root / f"to-{name}", models[name], **options), "tokens": TOKENS, **job}
        )
    first, second = (root / f"to-swapped/consolidated.0{rank}.pth" for rank in range(2))
    held = first.read_bytes()
    second.replace(first)
    second.write_bytes(held)
    run("in_meta.py", "makers", jobs)
    return root, models


@pytest.mark.parametrize("name", META_SAVES)
def test_what_metas_ranks_saved_computes_the_same_in_transformers(name, meta, tmp_path):
    # These sizes are of no published model, so they do not tell the generation.
    accept = ["guessed-setting"] if name in ("llama1", "llama3.2") else []
    given = {"rope_theta": 10000.0} if name == "llama1" else {}
    reloom.convert(meta[0] / name, tmp_path / "out", check=True, accept=accept, set=given)
    assert error(meta[0] / name, loaded(tmp_path / "out")) < TOLERANCE
    assert config_of(tmp_path / "out")["tie_word_embeddings"] == (name == "llama3.2")


def test_control_another_factor_of_the_rope_computes_otherwise(meta, tmp_path):
    reloom.convert(meta[0] / "llama3.2", tmp_path / "out", set={"rope_scaling": LLAMA3 | {"factor": 32.0}})
    assert error(meta[0] / "llama3.2", loaded(tmp_path / "out")) > 10 * TOLERANCE


@pytest.mark.parametrize("name", META_LOADS)
def test_metas_code_computes_what_transformers_does_unless_the_ranks_are_swapped(name, meta):
    found = error(meta[0] / f"to-{name}", meta[1][name])
    assert found > 0.1 if name == "swapped" else found < TOLERANCE


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    root, jobs, models = tmp_path_factory.mktemp("mistral"), [], {}
    seeing = {"tokens": WITH_IMAGE, "image": PIXELS.tolist()}
    for name, (params, file) in MISTRAL_SAVES.items():
        inputs = seeing if name == "vision" else {"tokens": TOKENS}
        jobs.append({"folder": with_params(root / name, params), "saves": file, **inputs})
    for name, settings in MISTRAL_LOADS.items():
        models[name] = build(name, **settings)
        folder = exported(root / f"to-{name}", models[name], for_="mistral")
        jobs.append({"folder": folder, **(seeing if settings else {"tokens": TOKENS})})
    run("in_mistral.py", "makers", jobs)
    return root, models


@pytest.mark.parametrize("name", MISTRAL_SAVES)
def test_what_mistrals_code_saved_computes_the_same_in_transformers(name, mistral, tmp_path):
    reloom.convert(source := mistral[0] / name, tmp_path / "out", check=True)
    auto = transformers.AutoModelForImageTextToText if name == "vision" else transformers.AutoModelForCausalLM
    assert error(source, auto.from_pretrained(tmp_path / "out", experts_implementation="eager")) < TOLERANCE
    reloom.convert(tmp_path / "out", tmp_path / "back", "consolidated", check=True)
    assert reloom.diff(source, tmp_path / "back").equal


def test_control_without_its_window_mistral_computes_otherwise(mistral, tmp_path):
    reloom.convert(mistral[0] / "window", tmp_path / "out", set={"sliding_window": None})
    assert error(mistral[0] / "window", loaded(tmp_path / "out")) > 0.1


@pytest.mark.parametrize("name", MISTRAL_LOADS)
def test_mistrals_code_computes_what_transformers_does(name, mistral):
    assert error(mistral[0] / f"to-{name}", mistral[1][name]) < TOLERANCE


TEXTS = [
    "Hello, world! It's 12345 o'clock.",
    "  two  spaces\n\n\tdef f(x):\r\n    return x/2  ",
    "Grüße, 世界 🦙 привет",
]
# Each maker's package holds its published tokenizers.
TOKENIZERS = {
    "llama3": ("llama_models/llama3/tokenizer.model", "tokenizer.model", "llama3"),
    "v1": ("mistral_common/data/tokenizer.model.v1", "tokenizer.model.v1", "pieces"),
    "v3": ("mistral_common/data/mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3", "pieces"),
    "tekken": ("mistral_common/data/tekken_240911.json", "tekken.json", "tekken"),
}


@pytest.fixture(scope="module")
def tokenized(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokenized")
    jobs = [
        {"file": PACKAGES / "makers" / file, "kind": kind, "texts": TEXTS, "out": root / name}
        for name, (file, _, kind) in TOKENIZERS.items()
    ]
    run("in_tokenizers.py", "makers", jobs)
    return root


@pytest.mark.parametrize("name", TOKENIZERS)
def test_transformers_gives_the_ids_of_the_makers_tokenizer(name, tokenized, tmp_path):
    model = build(
        "llama" if name == "llama3" else "mistral", vocab_size=131072, head_dim=6, num_hidden_layers=1
    )
    source, wanted = exported(tmp_path / "in", model), json.loads((tokenized / name).read_text())
    shutil.copy(PACKAGES / "makers" / TOKENIZERS[name][0], source / TOKENIZERS[name][1])
    reloom.convert(source, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert [tokenizer(text).input_ids for text in TEXTS] == wanted["ids"]
    assert {text: tokenizer.convert_tokens_to_ids(text) for text in wanted["specials"]} == wanted["specials"]
    stops = config_of(tmp_path / "out")["eos_token_id"]
    assert (stops if isinstance(stops, list) else [stops]) == wanted["stops"]
