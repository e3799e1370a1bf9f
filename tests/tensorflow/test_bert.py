"""Google's BERT, held to the outputs and files of the real one."""

import copy
import json

import pytest
import torch

import reloom
from reloom import ReloomError
from reloom.containers.tf_bundle import read_bundle
from reloom.storage.location import Location
from reloom.tensor.stored import from_array
from tests.deepspeed.cases import TOLERANCE, cases, checkpoint, copy_of, error_of, facts
from tests.files import assert_same_tensors, editing_json, tensors_in
from tests.models import build, first_output, loaded, saved
from tests.tensorflow.bundles import editing_table, editing_variables, entry

RELEASE, SQUAD, CLASSIFIER = "tf-bert-release", "tf-bert-squad", "tf-bert-classifier"


def variables(folder):
    tensors = read_bundle(Location.of(max(folder.glob("*.index")))).tensors
    return {name: torch.from_numpy(tensor.read()) for name, tensor in tensors.items()}


@pytest.mark.parametrize("case", cases("tf-*"))
def test_golden_outputs(case, tmp_path):
    report = reloom.convert(checkpoint(case), tmp_path / "hf")
    assert error_of(tmp_path / "hf", case) < TOLERANCE
    has_graph = any(checkpoint(case).glob("*.meta"))
    assert ["--set hidden_act=" in warning for warning in report.warnings] == ([] if has_graph else [True])
    (other,) = {"gelu", "gelu_new"} - {facts(case)["hf_config"]["hidden_act"]}
    assert reloom.convert(checkpoint(case), tmp_path / "wrong", set={"hidden_act": other}).warnings == []
    assert error_of(tmp_path / "wrong", case) > 4 * TOLERANCE


@pytest.mark.parametrize("case", cases("tf-*"))
def test_written_variables_are_tensorflows_own_less_the_training_state(case, tmp_path):
    report = reloom.convert(checkpoint(case), tmp_path / "out", "tf-bert", max_shard_size="10kB")
    assert len(list((tmp_path / "out").glob("*.data-*"))) > 1
    assert all(name.endswith(("adam_m", "adam_v", "global_step")) for name in report.dropped)
    kept = {
        name: tensor for name, tensor in variables(checkpoint(case)).items() if name not in report.dropped
    }
    assert_same_tensors(variables(tmp_path / "out"), kept)
    written, original = (
        json.loads((f / "bert_config.json").read_text()) for f in (tmp_path / "out", checkpoint(case))
    )
    assert written.items() <= original.items() and len(written) == 11


def test_what_is_left_out_is_named(tmp_path):
    dropped = reloom.convert(checkpoint(SQUAD), tmp_path / "hf").dropped
    assert dropped["global_step"] == dropped["cls/squad/output_bias/adam_v"] == "training state"
    assert "no place" in dropped["bert/pooler/dense/kernel"]
    (warning,) = reloom.convert(tmp_path / "hf", tmp_path / "tf", "tf-bert").warnings
    assert "bert/pooler/dense/kernel" in warning and not any(
        "pooler" in n for n in variables(tmp_path / "tf")
    )


def test_square_kernels_are_transposed_and_heads_are_not(tmp_path):
    settings = {"intermediate_size": 24, "num_labels": 24, "num_hidden_layers": 12}
    source = saved(tmp_path / "in", "bert", "BertForSequenceClassification", **settings)
    reloom.convert(source, tmp_path / "out", "tf-bert")
    written, wanted = variables(tmp_path / "out"), tensors_in(source)
    assert torch.equal(written["output_weights"], wanted["classifier.weight"])
    kernel = written["bert/encoder/layer_10/intermediate/dense/kernel"]
    assert torch.equal(kernel.T, wanted["bert.encoder.layer.10.intermediate.dense.weight"])


def test_the_exact_gelu_is_warned_of_and_kept_in_the_report(hf_folder, tmp_path):
    source = hf_folder("bert")
    (warning,) = reloom.convert(source, tmp_path / "tf", "tf-bert").warnings
    assert "computes the tanh form" in warning
    assert reloom.convert(tmp_path / "tf", tmp_path / "back").warnings == []
    assert torch.equal(first_output(loaded(tmp_path / "back")), first_output(loaded(source)))


def test_only_hugging_faces_config_settles_the_gelu(tmp_path):
    (warning,) = reloom.convert(
        checkpoint(CLASSIFIER), tmp_path / "a", config=checkpoint(CLASSIFIER)
    ).warnings
    assert "--set hidden_act=" in warning
    report = reloom.convert(checkpoint(CLASSIFIER), tmp_path / "b", config=tmp_path / "a")
    assert (report.config["hidden_act"], report.warnings) == ("gelu_new", [])


def test_another_activation_needs_no_graph(tmp_path):
    source = saved(tmp_path / "in", "bert", hidden_act="relu")
    assert reloom.convert(source, tmp_path / "tf", "tf-bert").warnings == []
    (tmp_path / "tf/reloom.json").unlink()
    assert reloom.open(tmp_path / "tf").architecture == reloom.open(source).architecture


def test_a_damaged_graph_leaves_a_guess(tmp_path):
    run = copy_of(SQUAD, tmp_path)
    (run / "model.ckpt-3.meta").write_bytes(b"\x12\xff\xff")
    unread, guess = reloom.convert(run, tmp_path / "out").warnings
    assert "model.ckpt-3.meta is damaged" in unread and "--set hidden_act=" in guess


def test_narrow_weights_become_the_float32_that_googles_code_restores(tmp_path):
    build("bert", hidden_act="gelu_new").bfloat16().save_pretrained(tmp_path / "in")
    report = reloom.convert(tmp_path / "in", tmp_path / "tf", "tf-bert", check=True)
    reloom.convert(tmp_path / "tf", tmp_path / "back")
    assert_same_tensors(
        tensors_in(tmp_path / "back"), {n: t.float() for n, t in tensors_in(tmp_path / "in").items()}
    )
    assert not report.warnings and "cast to float32" in report.changes[0]


def test_a_token_classifier_comes_back_as_one(tmp_path):
    report = reloom.convert(
        saved(tmp_path / "in", "bert", "BertForTokenClassification"), tmp_path / "tf", "tf-bert"
    )
    assert not report.dropped and any("token classifier" in w for w in report.warnings)
    (tmp_path / "tf/reloom.json").unlink()
    assert reloom.convert(tmp_path / "tf", tmp_path / "back").config["architectures"] == [
        "BertForTokenClassification"
    ]
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(tmp_path / "in"))


@pytest.mark.parametrize("ending", ["", ".index", ".data-00000-of-00001"])
@pytest.mark.parametrize("step", [1, 3])
def test_a_prefix_or_any_of_its_files_chooses_the_step(step, ending, tmp_path):
    reloom.convert(f"{checkpoint(CLASSIFIER)}/model.ckpt-{step}{ending}", tmp_path / "out")
    assert (error_of(tmp_path / "out", CLASSIFIER) < TOLERANCE) == (step == 3)


@pytest.mark.parametrize("name", ["checkpoint", "bert_config.json", "model.ckpt-3.meta"])
def test_other_files_of_the_folder_will_do(name):
    assert reloom.open(checkpoint(SQUAD) / name).architecture == reloom.open(checkpoint(SQUAD)).architecture


@pytest.mark.parametrize("stale", ["/gone/caf\\303\\251/", "gs://bucket/out/", "C:\\\\runs\\\\", "../"])
def test_a_moved_run_with_stray_files(stale, tmp_path):
    run = copy_of(CLASSIFIER, tmp_path)
    tracker = f'\ufeffmodel_checkpoint_path: "{stale}model.ckpt-3"\r\nlast_preserved_timestamp: 1.5\r\n'
    (run / "checkpoint").write_text(tracker, newline="")
    for stray in ("faiss.index", "._model.ckpt-9.data-00000-of-00001", "vocab.txt"):
        (run / stray).write_text("x")
    reloom.convert(run, tmp_path / "out")
    assert error_of(tmp_path / "out", CLASSIFIER) < TOLERANCE and (tmp_path / "out/vocab.txt").exists()


def test_another_programs_index_is_no_checkpoint(hf_folder, tmp_path):
    folder = hf_folder("bert")
    (folder / "passages.index").write_bytes(bytes(100))
    assert reloom.convert(folder, tmp_path / "out", dry_run=True).source_layout == "hf"


def test_sizes_come_from_the_tensors_and_only_the_heads_must_be_said(tmp_path):
    case = "tf-bert-pretraining"
    run = copy_of(case, tmp_path)
    (run / "bert_config.json").unlink()
    with pytest.raises(ReloomError, match="--set num_attention_heads="):
        reloom.open(run)
    reloom.convert(run, tmp_path / "out", set={"num_attention_heads": 3})
    assert error_of(tmp_path / "out", case) < TOLERANCE


def test_refuses_a_flipped_byte_and_writes_nothing(tmp_path):
    run = copy_of(RELEASE, tmp_path)
    data = bytearray((run / "bert_model.ckpt.data-00000-of-00001").read_bytes())
    data[-1] ^= 1
    (run / "bert_model.ckpt.data-00000-of-00001").write_bytes(data)
    with pytest.raises(ReloomError, match="cls/seq_relationship/output_weights is damaged: its checksum"):
        reloom.convert(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_refuses_a_variable_that_no_rule_knows(tmp_path):
    run = copy_of(RELEASE, tmp_path)
    with editing_variables(run / "bert_model.ckpt") as held:
        held["crf/transitions"] = held["bert/pooler/dense/bias/AdamWeightDecayOptimizer_1"] = held[
            "bert/pooler/dense/bias"
        ]
    with pytest.raises(ReloomError, match=r"No rule places 1 .*crf/transitions"):
        reloom.open(run)
    assert reloom.open(run, drop=["crf/*"]).architecture.layers == 3


def test_refuses_a_string_variable(tmp_path):
    run = copy_of(RELEASE, tmp_path)
    with editing_table(run / "bert_model.ckpt.index") as table:
        table[b"labels"] = entry(dtype=7)
    with pytest.raises(ReloomError, match="not plain numbers: labels"):
        reloom.open(run)
    assert reloom.open(run, drop=["labels"]).architecture.layers == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [("dense/.ATTRIBUTES/VARIABLE_VALUE", "TF2 object-graph"), ("conv/kernel", "not a whole BERT")],
)
def test_refuses_other_models(name, message, tmp_path):
    run = copy_of(RELEASE, tmp_path)
    with editing_variables(run / "bert_model.ckpt") as held:
        held.clear()
        held[name] = from_array(torch.ones(3).numpy())
    with pytest.raises(ReloomError, match=message):
        reloom.open(run)


@pytest.mark.parametrize(
    ("tracker", "message"),
    [
        (None, "no checkpoint file.*model.ckpt-1, model.ckpt-3"),
        ('model_checkpoint_path: "model.ckpt-9"', "names 'model.ckpt-9', which is missing"),
        ("model.ckpt-3", "not in protobuf's text format"),
        ("a {" * 5000, "not in protobuf's text format"),
    ],
    ids=["absent", "stale", "malformed", "nested"],
)
def test_refuses_a_folder_whose_newest_checkpoint_is_unknown(tracker, message, tmp_path):
    run = copy_of(CLASSIFIER, tmp_path)
    (run / "checkpoint").unlink()
    if tracker:
        (run / "checkpoint").write_text(tracker)
    with pytest.raises(ReloomError, match=message):
        reloom.open(run)


def test_refuses_a_config_of_another_size(tmp_path):
    run = copy_of(RELEASE, tmp_path)
    with editing_json(run / "bert_config.json") as config:
        config["vocab_size"] = 90
    with pytest.raises(ReloomError, match=r"word_embeddings has the shape \[99, 20\]"):
        reloom.open(run)


def test_refuses_a_pre_ln_bert(tmp_path):
    with pytest.raises(ReloomError, match="norm_place is 'pre'"):
        reloom.convert(checkpoint("deepspeed-kernel-preln-squad"), tmp_path / "out", "tf-bert")


def test_refuses_an_activation_that_googles_code_lacks(tmp_path):
    with pytest.raises(ReloomError, match="activation is 'silu'"):
        reloom.convert(saved(tmp_path / "in", "bert", hidden_act="silu"), tmp_path / "out", "tf-bert")


@pytest.mark.hub
def test_bert_base_goes_through_tensorflow_and_deepspeed_with_the_same_logits(tmp_path):
    import transformers

    name = "google-bert/bert-base-uncased"
    reloom.convert(name, tmp_path / "tf", "tf-bert")
    assert reloom.convert(tmp_path / "tf", tmp_path / "deepspeed", "deepspeed-torch").warnings == []
    (tmp_path / "deepspeed/reloom.json").unlink()
    reloom.convert(tmp_path / "deepspeed", tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    inputs = tokenizer("Paris is the [MASK] of France.", return_tensors="pt")
    with torch.no_grad():
        got = loaded(tmp_path / "hf")(**inputs)
        # A copy is aligned as `loaded` aligns its weights, so that both round alike.
        wanted = copy.deepcopy(transformers.BertForPreTraining.from_pretrained(name))(**inputs)
    assert torch.equal(got.prediction_logits, wanted.prediction_logits)
    assert torch.equal(got.seq_relationship_logits, wanted.seq_relationship_logits)
    assert tokenizer.decode(got.prediction_logits[0, 4].argmax()) == "capital"
