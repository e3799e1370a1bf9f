"""Trained checkpoints from the Hub, whose activations are far larger than a random model's."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoTokenizer

import reloom
from tests.fusion.tiny import HAS_ONEDNN, assert_same, run

pytestmark = pytest.mark.hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The loom stood idle through the winter, and nobody in the village remembered how to thread it.",
    "Good morning.",
    "A checkpoint can cost weeks of computing time.",
]


def both(loader, name):
    stock = loader.from_pretrained(name, dtype=torch.float32)
    return stock, reloom.fuse(copy.deepcopy(stock))


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        MINILM,
        "sentence-transformers/all-mpnet-base-v2",
    ],
)
def test_text_encoders(name, ran):
    stock, fused = both(AutoModel, name)
    inputs = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    ran.clear()
    found, wanted, exact = (
        run(model, **inputs)[0] for model in (fused, stock, copy.deepcopy(stock).double())
    )
    assert_same(found, wanted, inputs.attention_mask)
    # At padded positions the stock ModernBERT is itself 4e-4 from float64.
    assert (found - exact).abs().max() < max(1e-4, 1.5 * (wanted - exact).abs().max())
    assert (ran["layers"], ran["packings"]) == (stock.config.num_hidden_layers, 1)


@pytest.mark.parametrize(
    ("loader", "name", "prefix"),
    [
        (transformers.AutoModelForCausalLM, "openai-community/gpt2", ""),
        (transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", ""),
        (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", "translate English to German: "),
    ],
)
def test_generation(loader, name, prefix, ran):
    stock, fused = both(loader, name)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer([prefix + each for each in SENTENCES], padding=True, return_tensors="pt")
    options = {
        "max_new_tokens": 12,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    ran.clear()
    found, wanted = (model.generate(**inputs, **options) for model in (fused, stock))
    assert torch.equal(found.sequences, wanted.sequences)
    assert_same(*(torch.stack(each.logits).softmax(-1) for each in (found, wanted)))
    assert ran["native"] + ran["onednn"] >= HAS_ONEDNN


def test_vit(ran):
    stock, fused = both(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    pixels = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    ran.clear()
    assert_same(run(fused, pixels).logits, run(stock, pixels).logits)
    assert ran["layers"] == 12


def test_dinov2(ran):
    stock, fused = both(AutoModel, "facebook/dinov2-small")
    pixels = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    ran.clear()
    assert_same(run(fused, pixels).pooler_output, run(stock, pixels).pooler_output)
    assert ran["layers"] == 12


def test_wav2vec2(ran):
    stock, fused = both(AutoModel, "facebook/wav2vec2-base-960h")
    time = torch.arange(16000) / 16000
    sound = torch.stack([torch.sin(2000 * time**2), torch.sin(900 * time) * torch.sin(20 * time)])
    mask = (time < torch.tensor([[1.0], [0.6]])).long()
    ran.clear()
    found, wanted = (run(model, sound * mask, attention_mask=mask)[0] for model in (fused, stock))
    assert_same(found, wanted)
    assert ran["layers"] == 12


def test_whisper(ran):
    stock, fused = both(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    sound = torch.sin(2000 * (torch.arange(16000) / 16000) ** 2).numpy()
    extract = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    inputs = extract(sound, sampling_rate=16000, return_tensors="pt")
    inputs["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 50363]])
    ran.clear()
    assert_same(*(run(model, **inputs).logits.softmax(-1) for model in (fused, stock)))
    assert ran["layers"] == 4


def test_pipeline(ran):
    fill = transformers.pipeline("fill-mask", "distilbert/distilbert-base-uncased", device="cpu")
    prompts = ["Paris is the [MASK] of France.", "He [MASK]."]
    wanted = fill(prompts, batch_size=2, top_k=1)
    reloom.fuse(fill.model)
    ran.clear()
    for (found,), (stock,) in zip(fill(prompts, batch_size=2, top_k=1), wanted, strict=True):
        assert found == stock | {"score": pytest.approx(stock["score"], abs=1e-4)}
    assert ran["layers"] == 6


def test_sentence_transformers(ran):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    wanted = model.encode(SENTENCES, convert_to_tensor=True)
    reloom.fuse(model)
    ran.clear()
    assert_same(model.encode(SENTENCES, convert_to_tensor=True), wanted)
    assert (ran["layers"], ran["packings"]) == (6, 1)
