"""llama.cpp computes each family's float32 file as transformers computes its source."""

import numpy as np
import pytest
import sentence_transformers
import torch

import reloom
from tests.files import editing_tensors
from tests.frameworks.llama_cpp.judge import ask, error
from tests.gguf.cases import CASES, saved_case
from tests.models import YARN
from tests.predictions import with_prediction_layer

IDS = torch.randint(3, 97, (1, 48), generator=torch.Generator().manual_seed(1))
ANSWER = IDS[:, :9]
WRONG = 0.05  # No wrong conversion comes this near.


def tolerance(case):
    """llama.cpp looks GELU up in a table of float16."""
    return 1e-2 if case.startswith(("gemma", "gpt2", "bert", "t5-untied", "mt5")) else 1e-4


@torch.no_grad()
def error_in(file, model, **more):
    if model.config.model_type == "bert":
        return error(ask("embeddings", file, ids=IDS[0].tolist()), model.bert(IDS)[0][0])
    if model.config.is_encoder_decoder:
        found = ask("logits", file, ids=ANSWER[0].tolist(), encoded=IDS[0].tolist())
        return error(found, model(IDS, decoder_input_ids=ANSWER).logits[0])
    return error(ask("logits", file, ids=IDS[0].tolist(), **more), model(IDS).logits[0])


@pytest.mark.parametrize("case", CASES)
def test_a_family_computes_the_same(case, tmp_path):
    model = saved_case(tmp_path / "in", case)
    reloom.convert(tmp_path / "in", tmp_path / "out", "gguf", check=True)
    assert error_in(tmp_path / "out/model.gguf", model) < tolerance(case)

    # As a control, the rows of one projection that writes to the residual move by one.
    with editing_tensors(tmp_path / "in") as tensors:
        name = min(
            n
            for n in tensors
            if n.endswith(("o_proj.weight", "c_proj.weight", "output.dense.weight", ".o.weight"))
        )
        tensors[name] = tensors[name].roll(1, 0)
    reloom.convert(tmp_path / "in", tmp_path / "wrong", "gguf")
    assert error_in(tmp_path / "wrong/model.gguf", model) > WRONG


@torch.no_grad()
def test_the_rounded_ramp_of_gpt_oss_is_within_bfloat16(tmp_path):
    published = {
        "head_dim": 64,
        "rope_theta": 150000.0,
        "rope_scaling": YARN | {"factor": 32.0, "truncate": False},
    }
    # Every token takes every expert, so that bfloat16's error is not that of another choice.
    small = {"num_hidden_layers": 2, "num_local_experts": 3, "max_position_embeddings": 131072}
    model = saved_case(tmp_path / "in", "gpt_oss", **published, **small)
    reloom.convert(tmp_path / "in", tmp_path / "out", "gguf")
    ids = torch.randint(3, 97, (1, 2048), generator=torch.Generator().manual_seed(1))
    wanted, found = model(ids).logits[0], ask("logits", tmp_path / "out/model.gguf", ids=ids[0].tolist())
    assert error(found[:48], wanted[:48]) < 1e-2
    assert error(found[-128:], wanted[-128:]) < error(
        model.bfloat16()(ids).logits[0, -128:].float(), wanted[-128:]
    )


def test_the_language_model_of_a_gemma_4_with_towers(tmp_path):
    model = saved_case(tmp_path / "in", "gemma4-experts")
    reloom.edit(tmp_path / "in", tmp_path / "out", to="gguf", text_only=True, check=True)
    assert error_in(tmp_path / "out/model.gguf", model) < tolerance("gemma4")


def _with_a_fifth_layer(folder):
    with editing_tensors(folder) as tensors:
        own = {name.split(".3.", 1)[1]: t.flip(0) for name, t in tensors.items() if "layers.3." in name}
        own |= {f"{name}.weight": torch.rand(24) for name in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj.weight"] = torch.rand(24, 48)
        tensors |= {f"model.layers.4.{name}": tensor for name, tensor in own.items()}


@pytest.mark.parametrize("case", ["glm4_moe", "qwen3_5_text", "deepseek_v3"])
def test_a_prediction_layer_is_kept_where_llama_cpp_loads_one(case, tmp_path):
    model = saved_case(tmp_path / "in", case)
    (with_prediction_layer if case == "qwen3_5_text" else _with_a_fifth_layer)(tmp_path / "in")
    reloom.convert(tmp_path / "in", tmp_path / "out", "gguf", check=True)
    assert error_in(tmp_path / "out/model.gguf", model) < 1e-4
    assert reloom.open(tmp_path / "out").structure["prediction_layers"] == (case != "deepseek_v3")
    assert reloom.diff(tmp_path / "in", tmp_path / "out").equal == (case != "deepseek_v3")


def test_a_published_embedding_model_pools_as_sentence_transformers_does(tmp_path):
    name, text = "sentence-transformers/all-MiniLM-L6-v2", "The weights move, and the model stays the same."
    reloom.convert(name, tmp_path / "out", "gguf")
    reloom.convert(tmp_path / "out", tmp_path / "back")
    [ids] = ask("tokens", tmp_path / "out/model.gguf", texts=[text])
    [found] = np.array(ask("embeddings", tmp_path / "out/model.gguf", ids=ids, pooled=True))
    for source in name, str(tmp_path / "back"):
        wanted = sentence_transformers.SentenceTransformer(source).encode(text, normalize_embeddings=True)
        assert error(found / np.linalg.norm(found), wanted) < 1e-2
