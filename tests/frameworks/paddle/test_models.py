"""PaddleNLP runs what reloom wrote, and transformers runs what reloom read from PaddleNLP."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import reloom
from reloom.containers.pdparams import pdparams_parts, read_pdparams
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import from_array
from tests.files import editing_tensors, write_files
from tests.frameworks.environments import run_in
from tests.models import DECODER, ENCODER, build, loaded, token_ids

TOLERANCE = 2e-5
TOKENS = token_ids()
HEADS = [
    "ForMaskedLM",
    "ForQuestionAnswering",
    "ForSequenceClassification",
    "ForTokenClassification",
    "Model",
]
BERT = ENCODER | {"num_hidden_layers": 2, "layer_norm_eps": 1e-3}
ERNIE = BERT | {"use_task_id": True, "task_type_vocab_size": 5, "hidden_act": "relu"}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
SHARDS = {"max_shard_size": "20KB"}
STRETCHED = DECODER | {"rope_scaling_factor": 3.0, "max_position_embeddings": 8}

SAVED = {
    **{f"Bert{head}": {"class": f"Bert{head}", "config": BERT} for head in [*HEADS, "ForPretraining"]},
    **{f"Ernie{head}": {"class": f"Ernie{head}", "config": ERNIE} for head in [*HEADS, "ForPretraining"]},
    "bert-untied": {"class": "BertForMaskedLM", "config": BERT | {"tie_word_embeddings": False}},
    "bert-safetensors": {
        "class": "BertForPretraining",
        "config": BERT,
        "options": {"safe_serialization": True},
    },
    "bert-protocol2": {"class": "BertForMaskedLM", "config": BERT, "protocol": 2},
    "bert-protocol3": {"class": "BertForMaskedLM", "config": BERT, "protocol": 3},
    "ernie-no-types": {"class": "ErnieModel", "config": ERNIE | {"type_vocab_size": 0}},
    "ernie-ignored-keys": {"class": "ErnieModel", "config": ERNIE | {"pool_act": "none"}},
    "llama": {"config": DECODER | {"num_hidden_layers": 12}, "options": SHARDS},
    "llama-fused": {"config": DECODER | FUSED, "options": SHARDS | {"safe_serialization": True}},
    "llama-fused-all-heads": {"config": DECODER | FUSED | {"num_key_value_heads": 4}},
    "llama-bare-square": {
        "class": "LlamaModel",
        "config": DECODER | {"intermediate_size": 24, "num_key_value_heads": 4},
        "options": {"safe_serialization": True},
    },
    "llama-ignored-keys": {
        "config": DECODER
        | {
            "tie_word_embeddings": True,
            "hidden_act": "relu",
            "rope_scaling": {"type": "linear", "factor": 2.0},
        }
    },
    **{
        f"llama-{kind}": {"config": STRETCHED | {"rope_scaling_type": kind}}
        for kind in ("linear", "ntk", "dynamic_ntk")
    },
}

WRITTEN = {
    **{
        f"Bert{head}": ("bert", f"Bert{head}", {"layer_norm_eps": 1e-3})
        for head in [*HEADS, "ForPreTraining"]
    },
    **{f"Ernie{head}": ("ernie", f"Ernie{head}", {}) for head in [*HEADS, "ForPreTraining"]},
    "bert-untied": ("bert", "BertForMaskedLM", {"tie_word_embeddings": False}),
    "bert-labels": ("bert", "BertForSequenceClassification", {"num_labels": 7}),
    **{
        f"bert-{name}": ("bert", "BertModel", {"hidden_act": name})
        for name in ("relu", "swish", "tanh", "sigmoid", "mish", "relu6", "leaky_relu")
    },
    "llama": ("llama", None, {"head_dim": 6}),
    "llama-bare": ("llama-square", "LlamaModel", {}),
    "llama-tied": ("llama-tied", None, {"head_dim": 6}),
    "llama-linear": ("llama-linear", None, {"head_dim": 6}),
    "llama-dynamic": (
        "llama-square",
        None,
        {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}, "max_position_embeddings": 8},
    ),
    "mistral": ("mistral", None, {"head_dim": 6, "sliding_window": None}),
}
DTYPES = ["float32", "float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool"]
ARRAYS = {
    name: np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for name in DTYPES
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder in which Paddle, started once, has done every job."""
    work = tmp_path_factory.mktemp("paddle")
    for name, (recipe, class_name, settings) in WRITTEN.items():
        model = build(recipe, class_name, **settings)
        model.save_pretrained(work / f"hf-{name}")
        shard = "20kB" if name in ("llama", "BertForPreTraining") else None
        reloom.convert(work / f"hf-{name}", work / f"written-{name}", "paddle", max_shard_size=shard)
    reloom.convert(work / "hf-llama", work / "hf-bf16", dtype="bf16")
    reloom.convert(work / "hf-bf16", work / "written-bf16", "paddle")
    reloom.convert(work / "hf-llama", work / "hf-control")
    with editing_tensors(work / "hf-control") as tensors:
        name = "model.layers.0.self_attn.o_proj.weight"
        tensors[name] = tensors[name].T.contiguous()
    reloom.convert(work / "hf-control", work / "written-control", "paddle")
    parts = pdparams_parts({name: from_array(array) for name, array in ARRAYS.items()})
    write_files(work / "arrays", [OutputFile("in.pdparams", parts)])

    jobs = [{"do": "load", "folder": str(folder)} for folder in work.glob("written-*")]
    jobs += [
        {"do": "save", "folder": f"{work}/saved-{name}", "class": "LlamaForCausalLM", **job}
        for name, job in SAVED.items()
    ]
    jobs.append({"do": "resave", "folder": f"{work}/arrays"})
    (work / "jobs.json").write_text(json.dumps([job | {"tokens": TOKENS.tolist()} for job in jobs]))
    harness = Path(__file__).with_name("harness.py")
    run_in("paddle", "-P", harness, work / "jobs.json", env={"PPNLP_HOME": str(work), "HF_HUB_OFFLINE": "1"})
    return work


def error(hf_folder, paddle_folder):
    with torch.no_grad():
        got = [value for value in loaded(hf_folder)(input_ids=TOKENS).values() if torch.is_tensor(value)]
    wanted = np.load(f"{paddle_folder}.npz").values()
    return max(np.abs(mine.numpy() - theirs).max() for mine, theirs in zip(got, wanted, strict=True))


@pytest.mark.parametrize("name", [*WRITTEN, "bf16"])
def test_paddlenlp_runs_what_reloom_wrote(work, name):
    assert error(work / f"hf-{name}", work / f"written-{name}") < TOLERANCE


def test_one_transposed_square_matrix_would_be_noticed(work):
    assert error(work / "hf-llama", work / "written-control") > 1000 * TOLERANCE


@pytest.mark.parametrize("name", SAVED)
def test_transformers_runs_what_paddlenlp_saved(work, name, tmp_path):
    assert reloom.convert(work / f"saved-{name}", tmp_path / "hf").source_layout == "paddle"
    assert error(tmp_path / "hf", work / f"saved-{name}") < TOLERANCE


@pytest.mark.parametrize("name", ["llama-linear", "llama-ntk", "llama-dynamic_ntk"])
def test_unscaled_positions_would_be_noticed(work, name, tmp_path):
    reloom.convert(work / f"saved-{name}", tmp_path / "hf", set={"rope_scaling": None, "rope_theta": 5000.0})
    assert error(tmp_path / "hf", work / f"saved-{name}") > 1000 * TOLERANCE


@pytest.mark.parametrize("file", ["2", "3", "4", "nested"])
def test_every_dtype_passes_through_paddle(work, file):
    assert [str(name) for name in np.load(work / "arrays.npz").values()][:-1] == [
        f"paddle.{n}" for n in DTYPES
    ]
    tensors = read_pdparams(Location.of(work / f"arrays/{file}.pdparams"))
    for name, array in (ARRAYS | {"transposed": ARRAYS["float32"].T}).items():
        got = tensors[f"model.{name}" if file == "nested" else name].read()
        assert got.dtype == array.dtype and np.array_equal(got, array), name
