"""`reloom.load_into`, judged by what the filled module computes."""

import json

import pytest
import torch
from torch import nn

import reloom
from reloom import ReloomError
from tests.deepspeed.bing_bert import LAYERS, BingBert, group
from tests.deepspeed.cases import TOLERANCE, checkpoint, expected
from tests.files import assert_same_tensors, editing_tensors
from tests.models import DECODER, ENCODER, RECIPES, build, first_output, randomised, saved

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def blank(model):
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    return model


def bing_bert(case, layers, changes=(), **options):
    config = json.loads((checkpoint(case) / "bert_config.json").read_text()) | dict(changes)
    return BingBert(config, LAYERS[layers], **{"pre": "preln" in case, "squad": "squad" in case} | options)


@pytest.mark.parametrize(
    ("case", "layers", "output"),
    [
        ("tf-bert-release", "torch", "prediction_logits"),
        ("tf-bert-squad", "kernel", "start_logits"),
        ("deepspeed-kernel-preln-squad", "kernel", "start_logits"),
        ("deepspeed-torch-preln-pretraining", "torch", "logits"),
    ],
)
def test_a_deepspeed_bert_computes_the_golden_outputs(case, layers, output):
    model = bing_bert(case, layers)
    result = reloom.load_into(model, checkpoint(case))
    assert (result.filled, result.left, result.unused) == (list(model.state_dict()), [], [])
    assert (model(**expected(case, "input")) - expected(case, "output")[output]).abs().max() < TOLERANCE
    assert not model.bert.embeddings.word_embeddings.weight[model.words :].any()


def test_a_bare_bert_fills_all_but_the_head_of_a_wrapped_half_model(tmp_path):
    source = saved(tmp_path / "in", "bert", "BertModel")
    engine = group(module=BingBert(ENCODER, LAYERS["kernel"], squad=True).half())
    head = engine.module.qa_outputs.weight.clone()
    with pytest.warns(UserWarning, match="compute the tanh form"):
        result = reloom.load_into(engine, source)
    assert (result.left, result.unused) == (["module.qa_outputs.weight", "module.qa_outputs.bias"], [])
    assert torch.equal(engine.module.qa_outputs.weight, head)
    key_bias = build("bert", "BertModel").encoder.layer[3].attention.self.key.bias
    assert torch.equal(engine.module.bert.encoder.layer[3].attn_qkvb[24:48], key_bias.half())


def test_unused_heads_are_named_as_stored():
    result = reloom.load_into(bing_bert("tf-bert-squad", "kernel").bert, checkpoint("tf-bert-squad"))
    assert (result.left, result.unused) == ([], ["cls/squad/output_weights", "cls/squad/output_bias"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_family_of_transformers(recipe, hf_folder):
    model = blank(build(recipe))
    result = reloom.load_into(model, hf_folder(recipe))
    assert (result.left, result.unused) == ([], [])
    assert_same_tensors(model.state_dict(), build(recipe).state_dict())


def test_another_class_inside_a_users_module(hf_folder):
    tagger = group(
        encoder=torch.compile(blank(build("bert", "BertModel")), backend="eager"), tags=nn.Linear(24, 3)
    )
    result = reloom.load_into(tagger, hf_folder("bert"))
    assert result.left == ["tags.weight", "tags.bias"]
    assert len(result.unused) == 7 and all(name.startswith("cls.") for name in result.unused)
    assert torch.equal(first_output(tagger.encoder._orig_mod), first_output(build("bert").bert))


@pytest.mark.parametrize("class_name", ["CohereForCausalLM", "CohereModel"])
def test_a_model_with_no_table(class_name, tmp_path):
    source = randomised(class_name, **DECODER, head_dim=8)
    source.save_pretrained(tmp_path)
    model = blank(randomised("CohereForCausalLM", **DECODER, head_dim=8))
    assert reloom.load_into(model, tmp_path).left == []
    assert_same_tensors(model.model.state_dict(), source.base_model.state_dict())


def test_a_fused_model_sees_the_new_weights(hf_folder):
    model = reloom.fuse(blank(build("bert")))
    first_output(model)
    reloom.load_into(model, hf_folder("bert"))
    assert (first_output(model) - first_output(build("bert"))).abs().max() < TOLERANCE


def test_a_large_tensor_is_copied_in_steps(hf_folder, monkeypatch):
    monkeypatch.setattr("reloom.live.copying._STEP_BYTES", 700)
    model = blank(build("gpt2"))
    reloom.load_into(model, hf_folder("gpt2"))
    assert_same_tensors(model.state_dict(), build("gpt2").state_dict())


def test_the_other_gelu_is_a_warning(hf_folder):
    with pytest.warns(UserWarning, match="module computes the tanh form"):
        reloom.load_into(build("bert", hidden_act="gelu_new"), hf_folder("bert"))


def partitioned(model):
    next(model.parameters()).ds_id = 0
    return model


def with_extra_parameter(model):
    model.bert.encoder.gain = nn.Parameter(torch.ones(1))
    return model


SQUAD = "tf-bert-squad"
MISFITS = {
    "pre-LN kernel": (lambda: bing_bert(SQUAD, "kernel", pre=True), "norm_place is 'post'"),
    "heads": (
        lambda: bing_bert(SQUAD, "torch", {"num_attention_heads": 2}),
        "heads is 4, but would become 2",
    ),
    "fewer layers": (lambda: bing_bert(SQUAD, "kernel", {"num_hidden_layers": 1}), "layers is 2"),
    "small vocabulary": (lambda: bing_bert(SQUAD, "kernel", {"vocab_size": 80}), r"\[80, 24\] in the module"),
    "a parameter more": (
        lambda: with_extra_parameter(bing_bert(SQUAD, "kernel")),
        "nothing for bert.encoder.gain",
    ),
    "ZeRO 3": (lambda: partitioned(bing_bert(SQUAD, "kernel")), "ZeRO 3 has partitioned"),
    "float8": (
        lambda: bing_bert(SQUAD, "kernel").to(torch.float8_e5m2),
        "is torch.float8_e5m2 in the module",
    ),
    "other sizes": (lambda: build("bert"), "vocab_size is 93"),
    "other type": (lambda: randomised("CohereModel", **DECODER), "model type cohere"),
    "unknown module": (lambda: nn.Linear(2, 2), "neither is nor holds"),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_refuses_and_changes_nothing(misfit):
    make, message = MISFITS[misfit]
    model = blank(make())
    with pytest.raises(ReloomError, match=message):
        reloom.load_into(model, checkpoint(SQUAD))
    assert all((parameter.float() == 0.5).all() for parameter in model.parameters())


def test_refuses_the_meta_device():
    with pytest.raises(ReloomError, match="meta device"):
        reloom.load_into(bing_bert(SQUAD, "kernel").to("meta"), checkpoint(SQUAD))


def test_refuses_to_tie_what_differs(hf_folder):
    with pytest.raises(ReloomError, match=r"ties lm_head\.weight to model\.embed_tokens\.weight"):
        reloom.load_into(build("llama", tie_word_embeddings=True), hf_folder("llama"))


def test_refuses_experts_of_several_dtypes(hf_folder):
    folder = hf_folder("mixtral")
    with editing_tensors(folder) as tensors:
        name = "model.layers.0.block_sparse_moe.experts.3.w2.weight"
        tensors[name] = tensors[name].half()
    with pytest.raises(ReloomError, match="holds one dtype"):
        reloom.load_into(build("mixtral"), folder)


def test_a_head_of_another_size_can_be_dropped(tmp_path):
    source = saved(tmp_path / "in", "bert", "BertForSequenceClassification", num_labels=5)
    model = build("bert", "BertForSequenceClassification", num_labels=3)
    with pytest.raises(ReloomError, match="drop="):
        reloom.load_into(model, source)
    assert reloom.load_into(model, source, drop=["classifier.*"]).left == [
        "classifier.weight",
        "classifier.bias",
    ]
