"""Folders that PaddleNLP saved, held to the outputs that PaddleNLP gave."""

import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

import reloom
from tests.differences import differs
from tests.files import GOLDEN, config_of, editing_json, golden_error, tensors_in
from tests.models import loaded
from tests.paddle.folders import CASES, TOLERANCE, editing_state, folder_of, state_in

WORDS = "embeddings.word_embeddings.weight"


def error(folder, case, **options):
    """Of `folder`, converted, from PaddleNLP's outputs for `case`."""
    assert reloom.convert(folder, folder.parent / "hf", overwrite=True, **options).source_layout == "paddle"
    return golden_error(loaded(folder.parent / "hf"), GOLDEN / f"paddle-{case}")


def with_config(case, tmp_path, **changes):
    folder = folder_of(case, tmp_path)
    with editing_json(folder / "config.json") as config:
        config |= changes
    return folder


@pytest.mark.parametrize("case", [case.removeprefix("paddle-") for case in CASES])
def test_outputs_are_paddlenlps(case, tmp_path):
    assert error(folder_of(case, tmp_path), case) < TOLERANCE
    assert not {"paddlenlp_version", "pool_act", "fuse", "alibi"} & config_of(tmp_path / "hf").keys()
    wanted = torch.bfloat16 if "bf16" in case else torch.float32
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "hf").values()} == {wanted}


def test_a_square_matrix_left_untransposed_would_be_noticed(tmp_path):
    folder, name = folder_of("bert", tmp_path), "bert.encoder.layers.0.self_attn.out_proj.weight"
    with editing_state(folder) as state:
        state[name] = state[name].T
    assert error(folder, "bert") > 0.01


@pytest.mark.parametrize(
    ("case", "entry"),
    [
        ("llama", "model_state.pdparams"),
        ("llama", "config.json"),
        ("llama-fused-bf16", "config.json"),
        ("llama-fused-bf16", "model.safetensors.index.json"),
        ("llama-fused-bf16", "model-00003-of-00003.safetensors"),
    ],
)
def test_any_file_of_a_folder_may_be_named(case, entry):
    whole, named = (reloom.open(GOLDEN / f"paddle-{case}/checkpoint" / path) for path in ("", entry))
    assert (named.architecture, named.tensors) == (whole.architecture, whole.tensors)


@pytest.mark.parametrize(
    ("prefix", "metadata", "marked_config"),
    [("", {"format": "np"}, False), ("", None, True), ("llama.", {"format": "pt"}, False)],
)
def test_any_one_mark_tells_its_safetensors_from_hugging_faces(prefix, metadata, marked_config, tmp_path):
    folder = folder_of("llama", tmp_path)
    wanted = reloom.open(folder).tensors["layers.0.attention.output.weight"].read()
    state = {name.replace("llama.", prefix): array for name, array in state_in(folder).items()}
    safetensors.numpy.save_file(state, folder / "weights.safetensors", metadata)
    (folder / "model_state.pdparams").unlink()
    if not marked_config:
        with editing_json(folder / "config.json") as config:
            del config["paddlenlp_version"]
    assert np.array_equal(reloom.open(folder).tensors["layers.0.attention.output.weight"].read(), wanted)


def test_hugging_faces_own_files_stay_hf(hf_folder, tmp_path):
    folder = hf_folder("bert")
    shutil.copy(GOLDEN / "paddle-bert/checkpoint/model_state.pdparams", folder)
    assert reloom.convert(folder, tmp_path / "a").source_layout == "hf"
    (folder / "model_state.pdparams").unlink()
    with editing_json(folder / "config.json") as config:
        config["paddlenlp_version"] = None
    assert reloom.convert(folder, tmp_path / "b").source_layout == "hf"
    folder = hf_folder("llama")
    arrays = {name: tensor.numpy().copy() for name, tensor in tensors_in(folder).items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "np"})
    assert reloom.convert(folder, tmp_path / "c").source_layout == "hf"


def test_an_old_config_and_old_names(tmp_path):
    folder = folder_of("bert", tmp_path)
    lost = ("architectures", "model_type", "paddlenlp_version", "intermediate_size")
    base = {key: value for key, value in config_of(folder).items() if key not in lost}
    old = {"init_args": [base | {"init_class": "BertModel"}], "init_class": "BertForPretraining"}
    (folder / "config.json").unlink()
    (folder / "model_config.json").write_text(json.dumps(old))
    with editing_state(folder) as state:
        state["cls.predictions.decoder_weight"] = state.pop("cls.predictions.decoder.weight")
        del state["cls.predictions.decoder.bias"]
    assert error(folder, "bert") < TOLERANCE
    moved = (folder / "model_config.json").rename(tmp_path / "model_config.json")
    assert error(folder, "bert", config=moved) < TOLERANCE


def test_without_a_config_the_heads_the_activation_and_the_class_must_be_given(tmp_path):
    folder = folder_of("ernie", tmp_path)
    (folder / "config.json").unlink()
    with pytest.raises(reloom.ReloomError, match="--set num_attention_heads="):
        reloom.open(folder)
    message = differs(folder, "guessed-setting", set={"num_attention_heads": 4})
    assert "--set hidden_act=" in message and "whether the classifier is for sequences" in message
    given = {
        "num_attention_heads": 4,
        "hidden_act": "gelu",
        "architectures": ["ErnieForSequenceClassification"],
    }
    assert error(folder, "ernie", set=given) < TOLERANCE


def test_a_training_scripts_dict_under_any_name(tmp_path):
    folder = folder_of("ernie", tmp_path)
    content = {"model": state_in(folder), "optimizer": {"w_0_moment1_0": np.ones(2)}, "epoch": 3}
    (folder / "model_state.pdparams").unlink()
    (folder / "best.pdparams").write_bytes(pickle.dumps(content, 4))
    (folder / "best.pdopt").touch()
    assert error(folder, "ernie") < TOLERANCE
    dropped = reloom.convert(folder, tmp_path / "out").dropped
    assert dropped == dict.fromkeys(["optimizer.w_0_moment1_0", "epoch", "best.pdopt"], "training state")


@pytest.mark.parametrize(
    ("case", "ignored"),
    [
        ("ernie", {"layer_norm_eps": 0.1, "pool_act": "none", "is_decoder": True}),
        ("llama", {"hidden_act": "relu", "head_dim": 2, "attention_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ],
)
def test_keys_that_paddlenlp_ignores_have_no_effect(case, ignored, tmp_path):
    assert error(with_config(case, tmp_path, **ignored), case) < TOLERANCE


@pytest.mark.parametrize("stored", [["llama.embed_tokens.weight", "lm_head.weight"], ["lm_head.weight"]])
def test_a_head_that_paddlenlp_3_tied_is_not_transposed(stored, tmp_path):
    folder = with_config("llama", tmp_path, tie_word_embeddings=True)
    with editing_state(folder) as state:
        words = state.pop("llama.embed_tokens.weight")
        state |= dict.fromkeys(stored, words)
    model = reloom.open(folder)
    assert model.architecture.tied and np.array_equal(model.tensors["embedding.words.weight"].read(), words)


def test_ernies_padding_row_is_zeroed_and_reported(tmp_path):
    folder = folder_of("ernie", tmp_path)
    with editing_state(folder) as state:
        clean = state[f"ernie.{WORDS}"].copy()
        state[f"ernie.{WORDS}"][0] = 1
    assert "row, 0, is zeroed" in reloom.convert(folder, tmp_path / "hf").changes[0]
    assert np.array_equal(tensors_in(tmp_path / "hf")[f"ernie.{WORDS}"], clean)


@pytest.mark.parametrize(("case", "layout"), [("llama-fused-bf16", "megatron"), ("bert", "tf-bert")])
def test_straight_to_another_framework(case, layout, tmp_path):
    reloom.convert(folder_of(case, tmp_path), tmp_path / "other", layout, check=True)
    reloom.convert(tmp_path / "other", tmp_path / "hf")
    assert golden_error(loaded(tmp_path / "hf"), GOLDEN / f"paddle-{case}") < TOLERANCE


BAD_CONFIGS = {
    "fuse is true": ("bert", {"fuse": True}),
    "pool_act is not tanh": ("bert", {"pool_act": "none"}),
    "task_id is 2": ("ernie", {"task_id": 2}),
    "alibi is true": ("llama", {"alibi": True}),
    "use_long_sequence_strategies is true": ("llama", {"use_long_sequence_strategies": True}),
    "rope_scaling_type is 'yarn'": ("llama", {"rope_scaling_type": "yarn"}),
    "quantised": ("llama", {"quantization_config": {"weight_quantize_algo": "nf4"}}),
    "but .* holds roberta": ("bert", {"model_type": "roberta"}),
    "but .* holds TinyBertModel": ("bert", {"model_type": None, "architectures": ["TinyBertModel"]}),
    "no table for PaddleNLP's class": ("ernie", {"architectures": ["ErnieForMultipleChoice"]}),
    "does not hold PaddleNLP's llama": ("bert", {"model_type": "llama", "architectures": None}),
    "but the settings imply": ("llama-fused-bf16", {"num_key_value_heads": 3}),
    "the limit is 4,096 layers": ("bert", {"num_hidden_layers": 10**9}),
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_a_setting_with_no_counterpart_is_refused(message, tmp_path):
    case, changes = BAD_CONFIGS[message]
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.open(with_config(case, tmp_path, **changes))


def test_the_remedies_that_refusals_name_work(tmp_path):
    folder = with_config("llama", tmp_path / "d", rope_scaling_type="linear", rope_scaling_factor=4.0)
    assert error(folder, "llama") > 0.01 > TOLERANCE > error(folder, "llama", set={"rope_scaling_type": None})
    assert error(with_config("ernie", tmp_path / "a", task_id=2), "ernie", set={"task_id": 0}) < TOLERANCE
    model = reloom.open(with_config("bert", tmp_path / "b", pool_act="none"), drop="*pooler.*")
    assert "pooler" not in model.architecture.parts
    folder = with_config("ernie", tmp_path / "c", architectures=["ErnieForMultipleChoice"])
    model = reloom.open(folder, set={"architectures": ["ErnieModel"]}, drop="classifier.*")
    assert model.architecture.parts == {"pooler"}


BAD_FILES = {
    "each rank's piece": ["model_state.tp00.pdparams", "model_state.tp01.pdparams"],
    "index.json is missing": ["model_state-00001-of-00002.pdparams"],
    "Name the file to read: a.pdparams, b.pdparams": ["a.pdparams", "b.pdparams"],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_files_that_are_not_one_model_are_refused(message, tmp_path):
    for name in BAD_FILES[message]:
        shutil.copy(GOLDEN / "paddle-llama/checkpoint/model_state.pdparams", tmp_path / name)
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.open(tmp_path)


def test_a_bare_encoder_with_no_config_is_not_guessed_at(tmp_path):
    state = state_in(GOLDEN / "paddle-bert/checkpoint")
    bare = {name.removeprefix("bert."): array for name, array in state.items() if name.startswith("bert.")}
    (tmp_path / "encoder.pdparams").write_bytes(pickle.dumps(bare, 4))
    with pytest.raises(reloom.ReloomError, match="--set model_type=bert or ernie"):
        reloom.open(tmp_path)
    assert (
        reloom.open(tmp_path, set={"model_type": "bert", "num_attention_heads": 4}).architecture.layers == 2
    )
