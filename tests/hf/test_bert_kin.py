"""RoBERTa and DistilBERT, written in the layouts that hold a BERT."""

import pytest
import torch
import transformers

import reloom
from tests.files import assert_same_tensors, tensors_in
from tests.models import ENCODER, first_output, randomised

DISTILLED = {
    "vocab_size": 101,
    "dim": 24,
    "n_layers": 2,
    "n_heads": 4,
    "hidden_dim": 44,
    "max_position_embeddings": 40,
}
ROBERTA = ENCODER | {"num_hidden_layers": 2, "layer_norm_eps": 1e-12, "type_vocab_size": 1}
CASES = {
    "RobertaForMaskedLM": "paddle",
    "RobertaForSequenceClassification": "tf-bert",
    "XLMRobertaModel": "deepspeed-torch",
    "CamembertForTokenClassification": "tf-bert",
    "DistilBertForMaskedLM": "tf-bert",
    "DistilBertModel": "paddle",
    "DistilBertForQuestionAnswering": "deepspeed-torch",
    "DistilBertForTokenClassification": "paddle",
}


def transformers_class(folder):
    """Loaded leniently, since a DistilBERT has no pooler."""
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder)


def stored(folder, class_name, **settings):
    model = randomised(class_name, **(DISTILLED if "Distil" in class_name else ROBERTA) | settings)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("class_name", CASES)
def test_the_bert_computes_the_same(class_name, tmp_path):
    model = stored(tmp_path / "own", class_name)
    reloom.convert(tmp_path / "own", tmp_path / "there", CASES[class_name], check=True)
    reloom.convert(tmp_path / "there", tmp_path / "back")
    bert = transformers_class(tmp_path / "back")
    assert (bert.config.model_type, bert.config.pad_token_id) == ("bert", model.config.pad_token_id)
    torch.testing.assert_close(first_output(bert), first_output(model))


def test_to_hf_they_keep_their_own_names(tmp_path):
    stored(tmp_path / "own", "RobertaForMaskedLM")
    reloom.convert(tmp_path / "own", tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "own"))


@pytest.mark.parametrize(
    ("class_name", "settings", "cause"),
    [
        ("RobertaForMaskedLM", {"hidden_act": "relu"}, "LM head has GELU"),
        ("RobertaModel", {"layer_norm_eps": 1e-5}, "norm_eps is 1e-05"),
        ("DistilBertForSequenceClassification", {}, "No BERT computes the head"),
    ],
)
def test_what_no_bert_computes_is_refused(class_name, settings, cause, tmp_path):
    stored(tmp_path / "own", class_name, **settings)
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(tmp_path / "own", tmp_path / "out", "tf-bert")


def test_the_advice_for_a_distilled_classifier_works(tmp_path):
    stored(tmp_path / "own", "DistilBertForSequenceClassification")
    report = reloom.convert(
        tmp_path / "own", tmp_path / "out", "tf-bert", drop="*classifier.*", set={"architectures": []}
    )
    assert "pre_classifier.weight" in report.dropped
