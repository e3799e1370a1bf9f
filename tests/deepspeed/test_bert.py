"""DeepSpeed's BERT, held to the outputs and files of the real one."""

import json

import pytest
import torch
from safetensors.torch import save_file

import reloom
from reloom import ReloomError
from reloom.families import FAMILIES
from tests.deepspeed.bing_bert import LAYERS, BingBert
from tests.deepspeed.cases import (
    MODEL_FILE,
    TOLERANCE,
    cases,
    checkpoint,
    copy_of,
    editing,
    error_of,
    expected,
    facts,
    module_in,
)
from tests.deepspeed.zero import save_zero
from tests.differences import differs
from tests.files import assert_same_tensors, config_of, editing_json, tensors_in
from tests.models import ENCODER, build, first_output, loaded, randomised, saved, token_ids

CASES = cases("deepspeed-kernel-*") + cases("deepspeed-torch-*")
SQUAD = "deepspeed-torch-squad"
PRE_LN = "deepspeed-torch-preln-pretraining"


def bing_bert(folder, layers, **options):
    model = BingBert(json.loads((folder / "bert_config.json").read_text()), LAYERS[layers], **options)
    model.load_state_dict(module_in(folder))
    return model


def pre_ln(folder, head, **settings):
    randomised(f"RobertaPreLayerNorm{head}", **ENCODER, **settings).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_golden_outputs(case, tmp_path):
    report = reloom.convert(checkpoint(case), tmp_path / "hf")
    assert (report.source_layout, report.warnings) == (facts(case)["layout"], [])
    assert error_of(tmp_path / "hf", case) < TOLERANCE
    other = "gelu" if "kernel" in case else "gelu_new"
    reloom.convert(checkpoint(case), tmp_path / "wrong", set={"hidden_act": other})
    assert error_of(tmp_path / "wrong", case) > 5 * TOLERANCE


@pytest.mark.parametrize("case", CASES)
def test_the_reference_model_of_these_tests_is_deepspeeds(case):
    model = bing_bert(checkpoint(case), case.split("-")[1], pre="preln" in case, squad="squad" in case)
    wanted = expected(case, "output")["start_logits" if "squad" in case else "logits"]
    assert (model(**expected(case, "input")) - wanted).abs().max() < TOLERANCE


@pytest.mark.parametrize("case", CASES)
def test_written_tensors_are_deepspeeds_own_but_for_zero_padding(case, tmp_path):
    report = reloom.convert(checkpoint(case), tmp_path / "out", facts(case)["layout"])
    wanted, words = module_in(checkpoint(case)), report.config["vocab_size"]
    for name in ("bert.embeddings.word_embeddings.weight", "cls.predictions.bias"):
        wanted.get(name, torch.empty(0))[words:] = 0
    assert_same_tensors(module_in(tmp_path / "out"), wanted)


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("pre", [False, True])
def test_a_transformers_model_computes_the_same_in_deepspeed(layers, pre, tmp_path):
    settings = {"hidden_act": "gelu_new" if layers == "kernel" else "gelu", "type_vocab_size": 3}
    if pre:
        source = pre_ln(tmp_path / "in", "ForMaskedLM", pad_token_id=-1, **settings)
    else:
        source = saved(tmp_path / "in", "bert", "BertForQuestionAnswering", num_hidden_layers=12, **settings)
    report = reloom.convert(source, tmp_path / "out", f"deepspeed-{layers}")
    model = BingBert(config_of(source), LAYERS[layers], pre=pre, squad=not pre)
    missing, unexpected = model.load_state_dict(module_in(tmp_path / "out"), strict=False)
    assert not unexpected and all("pooler" in name or "seq_relationship" in name for name in missing)
    assert len(report.warnings) == 1 and "bert.pooler.dense_act.weight" in report.warnings[0]
    assert (model(token_ids()) - first_output(loaded(source))).abs().max() < TOLERANCE


@pytest.mark.parametrize(("case", "layers"), [("tf-bert-release", "torch"), ("tf-bert-squad", "kernel")])
def test_tensorflow_goes_straight_to_either_kind(case, layers, tmp_path):
    assert reloom.convert(checkpoint(case), tmp_path / "out", f"deepspeed-{layers}").warnings == []
    wanted = expected(case, "output")["start_logits" if "squad" in case else "prediction_logits"]
    model = bing_bert(tmp_path / "out", layers, squad="squad" in case)
    assert (model(**expected(case, "input")) - wanted).abs().max() < TOLERANCE


@pytest.mark.parametrize(
    "class_name", [name for kind in ("bert", "roberta-prelayernorm") for name in FAMILIES[kind].classes]
)
def test_every_class_comes_back_without_the_report(class_name, tmp_path):
    labels = 5 if "Classif" in class_name else 2
    randomised(class_name, **ENCODER, num_labels=labels, pad_token_id=-1).save_pretrained(tmp_path / "in")
    reloom.convert(tmp_path / "in", tmp_path / "out", "deepspeed-torch")
    (tmp_path / "out/reloom.json").unlink()
    assert reloom.convert(tmp_path / "out", tmp_path / "back").warnings == []
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(tmp_path / "in"))
    assert type(loaded(tmp_path / "back")).__name__ == class_name
    assert torch.equal(first_output(loaded(tmp_path / "back")), first_output(loaded(tmp_path / "in")))


@pytest.mark.parametrize(("multiple", "rows"), [(None, 104), (64, 128), (1, 101)])
def test_the_vocabulary_is_padded_in_all_three_places_and_trimmed(multiple, rows, hf_folder, tmp_path):
    source = hf_folder("bert")
    reloom.convert(source, tmp_path / "out", "deepspeed-kernel", pad_vocab_multiple=multiple)
    module = module_in(tmp_path / "out")
    words, decoder = (
        module["bert.embeddings.word_embeddings.weight"],
        module["cls.predictions.decoder.weight"],
    )
    assert (
        len(words) == len(module["cls.predictions.bias"]) == rows and words.data_ptr() == decoder.data_ptr()
    )
    (tmp_path / "out/reloom.json").unlink()
    reloom.convert(tmp_path / "out", tmp_path / "back")
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(source))


def test_a_forced_change_of_gelu_is_a_warning(hf_folder, tmp_path):
    report = reloom.convert(hf_folder("bert"), tmp_path / "kernel", "deepspeed-kernel")
    assert len(report.warnings) == 1 and "compute the tanh form" in report.warnings[0]
    report = reloom.convert(tmp_path / "kernel", tmp_path / "torch", "deepspeed-torch")
    assert "LM head's activation is gelu in DeepSpeed" in report.warnings[0]
    assert "compute the exact form" in report.warnings[1]


def test_parts_without_a_place_are_reported_by_name(tmp_path):
    dropped = reloom.convert(checkpoint(PRE_LN), tmp_path / "out").dropped
    assert {"bert.pooler.dense_act.bias", "cls.seq_relationship.weight", "optimizer"} <= dropped.keys()
    assert dropped["cls.predictions.bias[99:104]"] == "vocabulary padding"


def test_robertas_positions_are_shifted(tmp_path):
    source = pre_ln(tmp_path / "in", "ForQuestionAnswering", pad_token_id=1)
    report = reloom.convert(source, tmp_path / "out", "deepspeed-torch")
    assert "counts positions from 2" in report.warnings[0]
    reloom.convert(tmp_path / "out", tmp_path / "back")
    assert torch.equal(first_output(loaded(tmp_path / "back")), first_output(loaded(source)))


@pytest.mark.parametrize(
    "inside", ["latest", "bert_config.json", "global_step2", f"global_step2/{MODEL_FILE}"]
)
def test_any_path_of_the_folder_will_do(inside, tmp_path):
    run = copy_of(SQUAD, tmp_path)
    (run / "latest").write_bytes(b"\xef\xbb\xbfglobal_step2\r\n")
    assert reloom.open(run / inside).architecture == reloom.open(checkpoint(SQUAD)).architecture


BARE_FILES = {
    "plain": lambda state: state,
    "bing_bert": lambda state: {"epoch": 3, "model_state_dict": state},
    "wrapped": lambda state: {f"module.{name}": tensor for name, tensor in state.items()},
    "no prefix": lambda state: {name.removeprefix("bert."): tensor for name, tensor in state.items()},
    "gamma": lambda state: {
        name.replace("Norm.weight", "Norm.gamma"): tensor for name, tensor in state.items()
    },
}


@pytest.mark.parametrize("form", BARE_FILES)
def test_a_bare_state_dict(form, tmp_path):
    torch.save(BARE_FILES[form](module_in(checkpoint(SQUAD))), tmp_path / "my_model_states.pt")
    reloom.convert(tmp_path / "my_model_states.pt", tmp_path / "out", config=checkpoint(SQUAD))
    assert error_of(tmp_path / "out", SQUAD) < TOLERANCE


def test_a_folder_like_hugging_faces(tmp_path):
    (tmp_path / "in").mkdir()
    save_file(module_in(checkpoint(SQUAD)), tmp_path / "in/model.safetensors")
    (tmp_path / "in/config.json").write_bytes((checkpoint(SQUAD) / "bert_config.json").read_bytes())
    assert reloom.convert(tmp_path / "in", tmp_path / "out").source_layout == "deepspeed-torch"
    assert error_of(tmp_path / "out", SQUAD) < TOLERANCE


@pytest.mark.parametrize("layout", [None, "deepspeed-zero"])
def test_deepspeeds_bert_under_zero(layout, tmp_path):
    save_zero(tmp_path / "run", bing_bert(checkpoint(PRE_LN), "torch", pre=True), 3, 3)
    reloom.convert(tmp_path / "run", tmp_path / "out", from_=layout, config=checkpoint(PRE_LN))
    assert error_of(tmp_path / "out", PRE_LN) < TOLERANCE


def test_the_config_of_a_post_ln_bert_cannot_spoil_a_pre_ln_kernel(tmp_path):
    case = "deepspeed-kernel-preln-squad"
    config = json.loads((checkpoint(case) / "bert_config.json").read_text())
    build("bert", **config).config.save_pretrained(tmp_path / "config")
    reloom.convert(checkpoint(case), tmp_path / "out", config=tmp_path / "config")
    assert error_of(tmp_path / "out", case) < TOLERANCE


def test_a_job_files_vocabulary_size_yields_to_the_tokenizers(tmp_path):
    run = copy_of(SQUAD, tmp_path)
    config = json.loads((run / "bert_config.json").read_text())
    (run / "bert_config.json").unlink()
    del config["vocab_size"]
    job = tmp_path / "job.json"
    job.write_text(json.dumps({"bert_model_config": config | {"vocab_size_or_config_json_file": 119547}}))
    report = reloom.convert(run, tmp_path / "out", config=job, dry_run=True)
    assert report.config["vocab_size"] == 104 and "--set vocab_size=" in report.warnings[0]
    (run / "vocab.txt").write_text("word\n" * 101)
    report = reloom.convert(run, tmp_path / "out", config=job, dry_run=True)
    assert (report.config["vocab_size"], report.warnings) == (101, [])


def test_a_classifier_of_unknown_kind_must_be_named(tmp_path):
    run = copy_of(SQUAD, tmp_path)
    with editing(run / "global_step2" / MODEL_FILE) as content:
        content["module"] = {
            name.replace("qa_outputs", "classifier"): t for name, t in content["module"].items()
        }
    assert '["BertForTokenClassification"]' in differs(run, "guessed-setting")
    report = reloom.convert(run, tmp_path / "out", set={"architectures": ["BertForTokenClassification"]})
    assert (report.config["architectures"], report.warnings) == (["BertForTokenClassification"], [])


def test_refuses_without_the_number_of_heads(tmp_path):
    run = copy_of(SQUAD, tmp_path)
    (run / "bert_config.json").unlink()
    with pytest.raises(ReloomError, match="--set num_attention_heads="):
        reloom.open(run)
    reloom.convert(run, tmp_path / "out", set={"num_attention_heads": 3, "vocab_size": 101})
    assert error_of(tmp_path / "out", SQUAD) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        (SQUAD, {"vocab_size": 50}, "104 rows, more than padding a vocabulary of 50"),
        (SQUAD, {"vocab_size": 200}, r"has the shape \[104, 24\]"),
        (SQUAD, {"num_hidden_layers": 1}, "No rule places .*layer.1"),
        ("deepspeed-kernel-squad", {"pre_layer_norm": True}, "pre_layer_norm contradicts"),
        (PRE_LN, {"hidden_act": "relu"}, "relu in DeepSpeed, but gelu in transformers"),
    ],
)
def test_refuses_a_config_that_is_not_the_tensors(case, change, message, tmp_path):
    run = copy_of(case, tmp_path)
    with editing_json(run / "bert_config.json") as config:
        config |= change
    with pytest.raises(ReloomError, match=message):
        reloom.open(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"pad_token_id": 0}}, "pad_token_id must stay -1"),
        ({"set": {"model_type": "bert"}}, "model type roberta-prelayernorm, not bert"),
        ({"from_": "deepspeed-kernel"}, "layout deepspeed-torch"),
    ],
)
def test_refuses_flags_that_contradict_the_tensors(options, message):
    with pytest.raises(ReloomError, match=message):
        reloom.open(checkpoint(PRE_LN) / "epoch1_step2" / MODEL_FILE, **options)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("gpt2", {}, "holds BERT only"),
        ("megatron-bert", {}, "embedding_norm is False"),
        ("bert", {"layer_norm_eps": 1e-5}, "norm_eps is 1e-05"),
        ("bert", {"hidden_act": "relu"}, "activation is 'relu'"),
        ("bert", {"tie_word_embeddings": False}, "tied is False"),
        ("bert", {"is_decoder": True}, "is_decoder is True"),
    ],
)
def test_refuses_what_the_kernel_cannot_express(recipe, settings, message, tmp_path):
    with pytest.raises(ReloomError, match=message):
        reloom.convert(saved(tmp_path / "in", recipe, **settings), tmp_path / "out", "deepspeed-kernel")
