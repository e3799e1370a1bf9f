"""What only an engine on a GPU, or SGLang, would read. tests/frameworks/engines has vLLM and mlx-lm judge the rest."""

import re

import pytest
import torch

import reloom
from tests.files import GOLDEN, config_of, editing_json, editing_tensors
from tests.models import loaded, randomised, saved

_PUBLISHED_INDEX = {"use_sparse_attention": True, "sparse_num_index_heads": 2, "sparse_index_dim": 6}
_PUBLISHED_INDEX |= {"sparse_block_size": 8, "sparse_topk_blocks": 16, "sparse_local_block": 1}
_PUBLISHED_INDEX |= dict.fromkeys(("sparse_attention_freq", "sparse_disable_index_value"), [0, 1, 0, 1])  # noqa: RUF024
KEYS = {
    "deepseek_v4": {"topk_method": "noaux_tc"},
    "qwen3_5": {"mamba_ssm_dtype": "float32"},
    "glm_moe_dsa": {"index_topk_pattern": "FSFS"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "exaone_moe": {"sliding_window_pattern": "LLG", "is_moe_layer": [False, True, True, True]},
    "minimax_m3_vl": {
        "sparse_attention_config": _PUBLISHED_INDEX,
        "moe_layer_freq": [0, 1, 1, 1],
        "rotary_dim": 4,
    },
}


def text_config_of(folder):
    return config_of(folder).get("text_config") or config_of(folder)


@pytest.mark.parametrize("recipe", KEYS)
def test_a_megatron_run_gets_the_keys_that_engines_read(recipe, hf_folder, tmp_path):
    reloom.convert(hf_folder(recipe), tmp_path / "run", "megatron")
    (tmp_path / "run/reloom.json").unlink()
    reloom.convert(tmp_path / "run", tmp_path / "out")
    assert {key: text_config_of(tmp_path / "out").get(key) for key in KEYS[recipe]} == KEYS[recipe]


def test_a_stated_precision_of_the_state_is_kept(tmp_path):
    reloom.convert(saved(tmp_path / "in", "qwen3_5_text", mamba_ssm_dtype="bfloat16"), tmp_path / "out")
    assert config_of(tmp_path / "out")["mamba_ssm_dtype"] == "bfloat16"


def test_minimax_m3_is_read_by_its_published_keys(hf_folder, tmp_path):
    reloom.convert(source := hf_folder("minimax_m3_vl"), tmp_path / "published")
    with editing_json(tmp_path / "published/config.json") as config:
        text = config["text_config"]
        for key in [key for key in text if key.startswith("index_") or key.endswith("layer_types")]:
            del text[key]
        text["sparse_attention_config"]["sparse_score_type"] = "max"
    assert reloom.diff(source, tmp_path / "published").equal
    reloom.convert(tmp_path / "published", tmp_path / "out")
    assert text_config_of(tmp_path / "out")["sparse_attention_config"]["sparse_score_type"] == "max"


def test_blocks_of_fp8_spare_a_tower_by_its_own_name_too(tmp_path):
    text = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "head_dim": 128,
        "num_hidden_layers": 1,
        "vocab_size": 101,
    }
    source = saved(
        tmp_path / "in", "gemma3", text_config=text | {"num_attention_heads": 1, "num_key_value_heads": 1}
    )
    reloom.convert(source, tmp_path / "out", quantize="fp8")
    spared = config_of(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    assert {"vision_tower", "vision_tower.vision_model.encoder.layers.0.self_attn.out_proj"} <= {*spared}


def test_like_a_release_that_lacks_the_prediction_layers_copies(tmp_path):
    reloom.convert(GOLDEN / "megatron-deepseekv3-dist-mtp/checkpoint", source := tmp_path / "in")
    reloom.convert(source, tmp_path / "release", quantize="fp8")
    with editing_tensors(tmp_path / "release") as tensors:
        first, second = (name for name in tensors if re.search(r"\d\.(embed_tokens|shared_head\.head)", name))
        del tensors[first], tensors[second]
    reloom.convert(source, tmp_path / "out", like=tmp_path / "release")
    assert reloom.diff(tmp_path / "out", tmp_path / "release").equal


_ALIGNED = {
    "hidden_size": 128,
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 101,
}
_ALIGNED |= {"num_hidden_layers": 1, "intermediate_size": 256}
_DENSE_M3 = _ALIGNED | {"dense_intermediate_size": 256, "mlp_layer_types": ["dense"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["fp8", "int4"])
@pytest.mark.parametrize("kind", ["split", "joined", "without a table"])
def test_a_matrix_that_transformers_splits_or_joins_is_spared(kind, method, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    if kind == "without a table":
        randomised("Glm4MoeForCausalLM", "param2moe", **_ALIGNED, first_k_dense_replace=1).save_pretrained(
            source
        )
    elif kind == "split":
        saved(source, "sarvam_moe", **_ALIGNED)
    else:
        saved(source, "minimax_m3_vl", text_config=_DENSE_M3)
    if (kind, method) == ("joined", "int4"):
        with pytest.raises(reloom.ReloomError, match="misread-form"):
            reloom.convert(source, out, quantize=method)
        return
    assert "would lose the scales" in reloom.convert(source, out, quantize=method).warnings[0]
    reloom.convert(out, tmp_path / "plain", dtype="fp32")
    torch.testing.assert_close(loaded(out).state_dict(), loaded(tmp_path / "plain").state_dict())
