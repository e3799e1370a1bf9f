"""With no options, every value that the caller can see is the stock model's, at padded positions too."""

import copy
from collections.abc import Mapping

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers.models.auto import modeling_auto

import reloom
from reloom.fusion import bert_shortcut, layers
from reloom.fusion.model_types import TABLE
from tests.fusion.tiny import LENGTH, MASK, VOCABULARY, WIDTH, config_of, pair, randomised, run, text, tiny

NOT_TEXT = {"deit", "dinov2", "vilt", "vit", "vit_mae", "vit_msn", "whisper", "yolos"}
SPEECH = {"hubert", "wav2vec2"}
TYPES = [
    name for name, row in TABLE.items() if row.stacks and row.kind != "composite" and name not in NOT_TEXT
]
HEADS = """MAPPING FOR_MASKED_LM FOR_PRETRAINING FOR_SEQUENCE_CLASSIFICATION FOR_TOKEN_CLASSIFICATION
FOR_QUESTION_ANSWERING FOR_MULTIPLE_CHOICE FOR_NEXT_SENTENCE_PREDICTION FOR_SEQ_TO_SEQ_CAUSAL_LM FOR_CTC
FOR_AUDIO_CLASSIFICATION FOR_AUDIO_FRAME_CLASSIFICATION FOR_AUDIO_XVECTOR"""


def classes_of(model_type):
    tables = [f"MODEL_{head}_MAPPING_NAMES".replace("MAPPING_MAPPING", "MAPPING") for head in HEADS.split()]
    if TABLE[model_type].kind == "decoder":
        tables.append("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")
    names = {getattr(modeling_auto, table).get(model_type) for table in tables}
    if (
        model_type == "wav2vec2"
    ):  # Its pretraining head draws codes, and reads no hidden state that is not returned.
        names.remove("Wav2Vec2ForPreTraining")
    return [getattr(transformers, name) for name in sorted(names - {None})]


def random_masks(seed):
    """Gives right padding alone, and then left padding, holes and an empty row as well."""
    generator = torch.Generator().manual_seed(seed)
    right = torch.arange(LENGTH) < torch.randint(1, LENGTH, (6, 1), generator=generator)
    mixed = torch.cat([right[:2], right[2:4].flip(1), torch.rand(2, LENGTH, generator=generator) < 0.6])
    mixed[1] = False
    return right.long(), mixed.long()


def inputs_for(model, mask):
    model_type, name = model.config.model_type, type(model).__name__
    if model_type in SPEECH:
        samples = (torch.arange(150) < 60 + 6 * mask.sum(dim=1, keepdim=True)).long()
        return {"input_values": torch.randn(samples.shape), "attention_mask": samples}
    inputs = text(mask)
    if model.config.is_encoder_decoder:
        inputs["input_ids"][:, 5] = model.config.eos_token_id
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if name == "SplinterForPreTraining":
        inputs["question_positions"] = torch.ones(len(mask), 1).long()
    if name.endswith("ForMultipleChoice"):
        return {key: value.view(2, 3, -1) for key, value in inputs.items()}
    if name.endswith(("ForMaskedLM", "ForCausalLM")):
        inputs["labels"] = inputs["input_ids"]
    return inputs


def assert_all_same(found, wanted, where=""):
    if isinstance(wanted, transformers.Cache):
        stores = (getattr(each, "self_attention_cache", each) for each in (found, wanted))
        found, wanted = ([(layer.keys, layer.values) for layer in store.layers] for store in stores)
    if isinstance(wanted, Mapping):
        assert found.keys() == wanted.keys()
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, list | tuple):
        for ours, theirs in zip(found, wanted, strict=True):
            assert_all_same(ours, theirs, where)
    elif isinstance(wanted, str | None):
        assert found == wanted, where
    else:
        close = {"atol": 1e-4, "rtol": 1e-4, "equal_nan": True}
        torch.testing.assert_close(found, wanted, **close, msg=lambda message: f"{where}: {message}")


@pytest.fixture
def skipped(monkeypatch):
    """Lists, for each chain of layers that ran, whether it skipped padding."""
    decisions, decide = [], layers.skips_padding
    monkeypatch.setattr(
        layers, "skips_padding", lambda *a, **k: decisions.append(decide(*a, **k)) or decisions[-1]
    )
    monkeypatch.setattr(bert_shortcut, "skips_padding", layers.skips_padding)
    return decisions


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", TYPES)
def test_every_output_of_every_head(model_type, skipped, monkeypatch):
    for seed, kind in enumerate(classes_of(model_type)):
        torch.manual_seed(seed)
        config = config_of(model_type, **{"tdnn_dim": (8,) * 5} if model_type in SPEECH else {})
        stock = randomised(kind(config))
        fused = reloom.fuse(copy.deepcopy(stock))
        for mask in random_masks(seed + 20 * TYPES.index(model_type)):
            inputs = inputs_for(stock, mask)
            skipped.clear()
            wanted = run(stock, **inputs)
            assert_all_same(run(fused, **inputs), wanted, kind.__name__)
            if kind.__name__.endswith("ForSequenceClassification") and TABLE[model_type].kind == "encoder":
                assert skipped == [True] or model_type in SPEECH
        with monkeypatch.context() as patch:
            patch.setenv("RELOOM_KERNELS", "torch")
            assert_all_same(run(fused, **inputs), wanted, kind.__name__)


@pytest.mark.parametrize("path", ["native", "torch"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"attention": "eager"}),
        ("eurobert", {"classifier_pooling": "mean"}),
        ("eurobert", {"classifier_pooling": "bos"}),
        ("modernbert", {"classifier_pooling": "mean"}),
        ("modernbert", {"attention": "eager", "local_attention": 4}),
    ],
)
def test_a_classifiers_other_settings(model_type, settings, path, skipped, monkeypatch):
    if path == "torch":
        monkeypatch.setenv("RELOOM_KERNELS", path)
    stock, fused = pair(model_type, "ForSequenceClassification", **settings)
    for mask in (*random_masks(0), random_masks(1)[0].flip(1)):
        assert_all_same(run(fused, **text(mask)), run(stock, **text(mask)))
    assert skipped == [True] * 3


def test_an_empty_row_under_eager_attention_in_float16():
    stock, fused = (each.half() for each in pair("splinter"))
    inputs = text(random_masks(0)[1])
    torch.testing.assert_close(run(fused, **inputs)[0], run(stock, **inputs)[0], atol=2e-2, rtol=0)


class MeanOfAll(nn.Module):
    def forward(self, states):
        return states.mean(dim=1)


def hooked(path):
    def look(model):
        seen = []
        model.get_submodule(path).register_forward_hook(lambda _, given, output: seen.append((given, output)))
        run(model, **text())
        return [
            [each for each in given if torch.is_tensor(each) and each.dim() == 3] for given, _ in seen
        ], seen[0][1]

    return look


def with_head(head):
    def look(model):
        model.classifier = head
        return run(model, **text())

    return look


@pytest.mark.parametrize(
    "look",
    [
        lambda model: run(model, **text(), output_hidden_states=True),
        lambda model: run(model.roberta, **text()),
        *map(hooked, ["roberta", "roberta.encoder", "roberta.encoder.layer.1", "classifier"]),
        hooked("roberta.encoder.layer.2.output.dense"),
        *map(with_head, [MeanOfAll(), nn.Identity(), nn.Flatten()]),
    ],
)
def test_whoever_looks_inside_a_classifier_sees_the_padding(look):
    stock, fused = pair("roberta", "ForSequenceClassification")
    assert_all_same(look(fused), look(stock))


def test_the_report_says_which_and_what_it_gains():
    fused = pair("bert", "ForSequenceClassification")[1]
    run(fused, **text())
    report = str(reloom.fusion_report(fused))
    assert "skipped in `BertForSequenceClassification.forward`" in report and "saved about 42%" in report
    run(fused.bert, **text())
    assert 1 - MASK.float().mean() == pytest.approx(0.42, abs=0.005)
    assert "would have saved about 42%" in reloom.fusion_report(fused).padding
    assert "skip_padding=True" in reloom.fusion_report(fused.bert).padding


TEXTS = ["w5 w9 w11 w40 w7 w8 w21 w33", "w6", "w12 w13 w14", ""]


def tokenizer(side="right"):
    special = ["[CLS]", "[PAD]", "[SEP]", "[MASK]"]
    words = {word: number for number, word in enumerate([*special, *(f"w{i}" for i in range(4, VOCABULARY))])}
    core = Tokenizer(models.WordLevel(words, "w4"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = dict(zip(["cls_token", "pad_token", "sep_token", "mask_token"], special, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, padding_side=side, model_max_length=40, **names
    )


@pytest.mark.parametrize(
    ("task", "head", "inputs", "options"),
    [
        ("feature-extraction", "", TEXTS[:3], {}),
        ("fill-mask", "ForMaskedLM", [f"{each} [MASK]" for each in TEXTS], {}),
        ("text-classification", "ForSequenceClassification", TEXTS[:3], {"top_k": None}),
        ("token-classification", "ForTokenClassification", TEXTS[:3], {"ignore_labels": []}),
        (
            "zero-shot-classification",
            "ForSequenceClassification",
            TEXTS[:3],
            {"candidate_labels": ["w8", "w9 w5"]},
        ),
    ],
)
def test_pipelines(task, head, inputs, options):
    pipes = (
        transformers.pipeline(task, each, tokenizer=tokenizer(), device="cpu") for each in pair("bert", head)
    )
    wanted, found = (pipe(inputs, batch_size=4, **options) for pipe in pipes)
    assert_all_same(found, wanted)


@pytest.fixture
def folder_of(tmp_path):
    def saved(model_type, head="", side="right"):
        tiny(model_type, head).save_pretrained(tmp_path)
        tokenizer(side).save_pretrained(tmp_path)
        return str(tmp_path)

    return saved


@pytest.mark.parametrize(
    ("model_type", "side"), [("bert", "right"), ("modernbert", "left"), ("qwen3", "left")]
)
def test_sentence_transformers_under_every_pooling(model_type, side, folder_of, skipped):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    pooling = modules.Pooling(WIDTH, pooling_mode=modules.Pooling.POOLING_MODES)
    parts = [modules.Transformer(folder_of(model_type, side=side)), pooling]
    stock = SentenceTransformer(modules=parts, device="cpu")
    fused = copy.deepcopy(reloom.fuse(copy.deepcopy(stock)))
    for options, skips in (
        ({}, True),
        ({"output_value": None}, False),
        ({"output_value": "token_embeddings"}, False),
    ):
        skipped.clear()
        assert_all_same(fused.encode(TEXTS, **options), stock.encode(TEXTS, **options))
        assert skipped == [skips]
    assert_all_same(*(run(each, each.preprocess(TEXTS)) for each in (fused, stock)))

    seen = []
    for each in stock, fused:
        with each.register_forward_hook(lambda _, given, features: seen.append(features["token_embeddings"])):
            each.encode(TEXTS)
    assert_all_same(*seen)

    convolution = modules.CNN(WIDTH, WIDTH // 2, [3, 5])  # It mixes padding into the real tokens.
    for each in stock, fused:
        each.insert(1, convolution)
    assert_all_same(fused.encode(TEXTS), stock.encode(TEXTS))
    assert "encode" not in vars(reloom.unfuse(fused))


def test_one_text_goes_around_the_stock_encode_and_gives_its_result(folder_of, monkeypatch):
    from sentence_transformers import SentenceTransformer

    stock = SentenceTransformer(folder_of("bert"), device="cpu", prompts={"query": "w70 "})
    fused = reloom.fuse(copy.deepcopy(stock))

    def check():
        for inputs, options in (TEXTS[0], {}), (TEXTS[2:3], {"normalize_embeddings": True}):
            assert_all_same(fused.encode(inputs, **options), stock.encode(inputs, **options))

    check()
    with monkeypatch.context() as patch:
        patch.setattr(fused, "eval", None)
        check()
    fused[0].auto_model.embeddings.dropout.train()
    check()
    for name, value in ("truncate_dim", 5), ("default_prompt_name", "query"):
        with monkeypatch.context() as patch:
            for each in stock, fused:
                patch.setattr(each, name, value)
            check()


def test_a_reranker_a_sparse_encoder_and_colbert(folder_of, skipped):
    from sentence_transformers import CrossEncoder, MultiVectorEncoder, SparseEncoder

    def both(model):
        return reloom.fuse(copy.deepcopy(model)), model

    rerankers = both(CrossEncoder(folder_of("bert", "ForSequenceClassification"), device="cpu"))
    assert_all_same(*(each.predict([(one, one) for one in TEXTS]) for each in rerankers))
    assert skipped == [True]
    sparse = both(SparseEncoder(folder_of("bert", "ForMaskedLM"), device="cpu"))
    assert_all_same(*(each.encode(TEXTS).to_dense() for each in sparse))
    colbert = MultiVectorEncoder(folder_of("bert"), device="cpu")
    colbert[0].query_expansion = {"strategy": "fixed", "length": 12, "attend": False}
    found, wanted = (each.encode_query(TEXTS[:3]) for each in both(colbert))
    assert len(wanted[1]) == 12
    assert_all_same(found, wanted)
