"""Every model type matches its stock self, and really takes the fused path."""

import copy

import pytest
import torch
import transformers

import reloom
from reloom.fusion import torch_path
from reloom.fusion.model_types import TABLE
from reloom.kernels import launch
from reloom.kernels.choice import VARIABLE
from tests.fusion.tiny import (
    BATCH,
    HAS_KERNELS,
    HAS_ONEDNN,
    LAYERS,
    LENGTH,
    MASK,
    WIDTH,
    assert_agree,
    assert_same,
    config_of,
    pair,
    randomised,
    run,
    text,
    tiny,
)

SERVED_BY_BETTERTRANSFORMER = """
albert bark bart bert bert-generation blenderbot blip-2 bloom camembert clip codegen data2vec-text deit
distilbert electra ernie fsmt gpt2 gpt_neo gpt_neox gptj hubert layoutlm m2m_100 marian markuplm mbart opt
pegasus prophetnet rembert roberta roc_bert roformer splinter t5 tapas vilt vit vit_mae vit_msn wav2vec2
xlm-roberta yolos
"""
WITH_OWN_ATTENTION = {"bloom", "fsmt", "gpt_neo", "prophetnet"}
LEFT_PADDED = MASK.sort(dim=1).values
RIGHT_PADDED = LEFT_PADDED.flip(1)


def of_kind(*kinds):
    return [(name, {}) for name, row in TABLE.items() if row.kind in kinds]


def cases(*listed):
    ids = ["-".join([name, *(f"{key}={value}" for key, value in own.items())]) for name, own in listed]
    return pytest.mark.parametrize(("model_type", "settings"), listed, ids=ids)


def inputs_for(model_type):
    """A model's inputs, and which positions of its encoder's output are real (None for all)."""
    pixels = {"pixel_values": torch.randn(BATCH, 3, 16, 16)}
    targets = {"decoder_input_ids": text()["input_ids"][:, 4:9]}
    if model_type in ("deit", "dinov2", "vit", "vit_mae", "vit_msn", "yolos"):
        return pixels, None
    if model_type == "vilt":
        return text() | pixels, torch.cat([MASK, torch.ones(BATCH, 17)], dim=1)
    if model_type in ("hubert", "wav2vec2"):
        frames = MASK.sum(dim=1, keepdim=True)
        samples = (torch.arange(4 * LENGTH + 4) < 4 * frames + 4).long()
        inputs = {"input_values": torch.randn(samples.shape), "attention_mask": samples}
        return inputs, torch.arange(LENGTH) < frames
    if model_type == "whisper":
        return {"input_features": torch.randn(BATCH, 8, 2 * LENGTH)} | targets, None
    if model_type in ("deberta-v2", "gemma3_text"):  # Holes send deberta-v2 to its stock code.
        return text(RIGHT_PADDED), RIGHT_PADDED
    return text() | (targets if TABLE[model_type].kind == "encoder-decoder" else {}), MASK


def test_the_table_has_every_type_that_bettertransformer_served():
    assert len(set(SERVED_BY_BETTERTRANSFORMER.split()) & set(TABLE)) == 44


@cases(
    *of_kind("encoder", "encoder-decoder"),
    ("bert", {"attention": "eager", "hidden_act": "mish", "chunk_size_feed_forward": 1}),
    ("bert", {"num_hidden_layers": 12, "intermediate_size": WIDTH}),
    ("deberta-v2", {"share_att_key": False, "position_buckets": -1, "max_relative_positions": 6}),
    ("deberta-v2", {"pos_att_type": ["p2c"], "conv_kernel_size": 3}),
    ("deberta-v2", {"relative_attention": False, "pos_att_type": None}),
    ("dinov2", {"use_swiglu_ffn": True}),
    ("gemma3_text", {"use_bidirectional_attention": True}),
    ("modernbert", {"attention": "eager", "mlp_bias": True, "norm_bias": True, "attention_bias": True}),
    ("hubert", {"do_stable_layer_norm": True}),
    ("roformer", {"rotary_value": True}),
    ("t5", {"feed_forward_proj": "gated-gelu", "attention": "eager"}),
    ("vit", {"qkv_bias": False}),
    ("wav2vec2", {"do_stable_layer_norm": True}),
)
def test_encoders(model_type, settings, ran, monkeypatch):
    stock, fused = pair(model_type, **settings, skip_padding=True)
    native_only = any(shape.native_only for shape in TABLE[model_type].stacks.values())
    if native_only and not HAS_KERNELS:
        pytest.skip("only the native kernels fuse this type")
    inputs, real = inputs_for(model_type)
    is_chained = model_type != "yolos" and "conv_kernel_size" not in settings
    seq2seq = stock.config.is_encoder_decoder
    prefix = "encoder_" * seq2seq
    depth = {"albert": 8}.get(model_type, settings.get("num_hidden_layers", LAYERS))
    wanted = run(stock, **inputs, output_hidden_states=True)

    def check():
        ran.clear()
        found = run(fused, **inputs)
        states = found[f"{prefix}last_hidden_state"]
        assert_same(states, wanted[f"{prefix}last_hidden_state"], real)
        assert_same(found[0], wanted[0], None if seq2seq else real)
        if wanted.get("pooler_output") is not None:
            assert_same(found.pooler_output, wanted.pooler_output)
        assert (ran["layers"], ran["packings"]) == (depth, 1 if is_chained else depth)
        if real is not None and TABLE[model_type].kind != "decoder":  # Skipped padding is all alike.
            starts_real = real[:, 0] != 0
            padding = states[starts_real][real[starts_real] == 0]
            assert (padding == padding[0]).all()

    check()
    if "hidden_act" not in settings:
        assert (bool(ran["native"]), bool(ran["onednn"])) == (HAS_KERNELS, HAS_ONEDNN and not HAS_KERNELS)

    if model_type != "vilt":  # which fails without a mask, fused or not
        unmasked = inputs | {"attention_mask": None} if "attention_mask" in inputs else inputs
        assert_same(run(fused, **unmasked)[0], run(stock, **unmasked)[0])

    ran.clear()
    each_layer = run(fused, **inputs, output_hidden_states=True)[f"{prefix}hidden_states"]
    for found, stock_states in zip(each_layer, wanted[f"{prefix}hidden_states"], strict=True):
        assert_same(found, stock_states, real)
    assert ran["layers"] == depth

    for module in launch, torch_path:  # a batch too large to run at once
        monkeypatch.setattr(module, "TOKENS_PER_THREAD", 10)
    check()

    monkeypatch.setenv(VARIABLE, "torch")  # an install without a compiler
    if native_only:
        assert_same(run(fused, **inputs)[0], wanted[0], real)
        assert "only the native kernels" in str(reloom.fusion_report(fused))
        return
    check()
    assert (ran["native"], bool(ran["onednn"])) == (0, HAS_ONEDNN)

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # another CPU or torch
    check()
    assert not ran["onednn"]


@cases(
    *of_kind("decoder"),
    ("bert", {"is_decoder": True}),
    ("bloom", {"apply_residual_connection_post_layernorm": True}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("opt", {"do_layer_norm_before": False}),
)
def test_decoders(model_type, settings, ran, monkeypatch):
    stock, fused = pair(model_type, "ForCausalLM", **settings)
    ran.clear()
    assert_agree(stock, fused)
    assert ran["layers"] == LAYERS or ran["native"] + ran["onednn"] >= 4 * LAYERS * HAS_ONEDNN
    assert ran["sdpa"] == LAYERS * (model_type in WITH_OWN_ATTENTION)
    assert_generates_alike(stock, fused, text(LEFT_PADDED))
    assert_agree(stock, fused, torch.ones_like(MASK), attention_mask=None)
    monkeypatch.setenv(VARIABLE, "torch")
    assert_agree(stock, fused)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_agree(stock, fused, torch.ones_like(MASK), attention_mask=None)


@pytest.mark.parametrize("model_type", [name for name, _ in of_kind("encoder-decoder")])
def test_seq2seq_generation(model_type, ran):
    stock, fused = pair(model_type, "ForSpeechSeq2Seq" if model_type == "whisper" else "ForSeq2SeqLM")
    inputs = inputs_for(model_type)[0]
    del inputs["decoder_input_ids"]
    ran.clear()
    assert_generates_alike(stock, fused, inputs, num_beams=2)
    assert ran["layers"] == LAYERS
    assert bool(ran["sdpa"]) == (model_type in WITH_OWN_ATTENTION)


def assert_generates_alike(stock, fused, inputs, **options):
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    wanted, found = (model.generate(**inputs, **options) for model in (stock, fused))
    assert torch.equal(found["sequences"], wanted["sequences"])
    assert_same(torch.stack(found["logits"]), torch.stack(wanted["logits"]))


def test_bloom_that_reads_its_weights_in_slices_keeps_its_own_attention(ran):
    assert_agree(*pair("bloom", slow_but_exact=True, pretraining_tp=2))
    assert not ran["sdpa"]


def test_fsmt_decoder_without_a_cache_masks_padding_and_the_future():
    inputs = text() | {"decoder_input_ids": text()["input_ids"][[0, 1, 4, 5, 0, 1]], "use_cache": False}
    stock, fused = pair("fsmt")
    assert_same(run(fused, **inputs)[0], run(stock, **inputs)[0])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padded", [True, False])
def test_clip(attention, padded, ran):
    towers = {f"{name}_config": config_of(f"clip_{name}_model").to_dict() for name in ("text", "vision")}
    stock, fused = pair("clip", attention=attention, **towers)
    inputs = text(LEFT_PADDED.flip(1)) | {"pixel_values": torch.randn(2, 3, 16, 16)}
    if not padded:
        del inputs["attention_mask"]
    ran.clear()
    found, wanted = run(fused, **inputs), run(stock, **inputs)
    assert_same(found.logits_per_image, wanted.logits_per_image)
    assert_same(found.text_model_output[0], wanted.text_model_output[0])  # diffusion models read the padding
    assert (ran["layers"], ran["packings"]) == (2 * LAYERS, 2)


@pytest.mark.parametrize(
    "tower", ["clip_text_model", "clip_vision_model", "siglip_text_model", "siglip_vision_model"]
)
def test_a_lone_clip_tower(tower, ran):
    if tower == "siglip_text_model":
        stock = randomised(transformers.SiglipTextModel(config_of(transformers.SiglipTextConfig)))
    else:
        stock = tiny(tower)
    fused = reloom.fuse(copy.deepcopy(stock))
    inputs = text() if "text" in tower else {"pixel_values": torch.randn(2, 3, 16, 16)}
    ran.clear()
    assert_same(run(fused, **inputs)[0], run(stock, **inputs)[0])
    assert ran["layers"] == LAYERS


@pytest.mark.parametrize(("language_model", "stacks"), [("opt", 1), ("t5", 2)])
def test_blip2(language_model, stacks, ran):
    config = transformers.Blip2Config(
        vision_config=config_of(transformers.Blip2VisionConfig).to_dict(),
        qformer_config=config_of(transformers.Blip2QFormerConfig).to_dict(),
        text_config=config_of(language_model).to_dict(),
        num_query_tokens=2,
        image_token_index=0,
    )
    stock = randomised(transformers.Blip2ForConditionalGeneration(config))
    fused = reloom.fuse(copy.deepcopy(stock))
    inputs = text(MASK[:2]) | {"pixel_values": torch.randn(2, 3, 16, 16)}
    inputs["input_ids"][:, :2] = 0
    if language_model == "t5":
        inputs["decoder_input_ids"] = text(MASK[:2])["input_ids"]
    ran.clear()
    assert_same(run(fused, **inputs).logits, run(stock, **inputs).logits, MASK[:2])
    assert ran["layers"] == stacks * LAYERS
    assert {name.split(".")[0] for name in reloom.fusion_report(fused).fused} == {
        *("vision_model", "qformer", "language_projection", "language_model")
    }


def test_bark(ran):
    sizes = {"input_vocab_size": 90, "output_vocab_size": 90, "block_size": 32, "hidden_size": WIDTH}
    sizes |= {"num_layers": LAYERS, "num_heads": 2}
    codec = {"model_type": "encodec", "hidden_size": 8, "num_filters": 2, "upsampling_ratios": [2]}
    parts = {f"{name}_config": dict(sizes) for name in ("semantic", "coarse_acoustics", "fine_acoustics")}
    config = transformers.BarkConfig(**parts, codec_config=codec | {"codebook_size": 8, "sampling_rate": 200})
    stock = randomised(transformers.BarkModel(config))
    fused = reloom.fuse(copy.deepcopy(stock))
    assert_agree(stock.semantic, fused.semantic)
    assert_agree(stock.coarse_acoustics, fused.coarse_acoustics)
    codes = {"codebook_idx": 3, "input_ids": torch.randint(90, (BATCH, LENGTH, 8))}
    assert_agree(stock.fine_acoustics, fused.fine_acoustics, **codes)
    assert ran["sdpa"] == 3 * LAYERS
    assert list(reloom.fusion_report(fused).left) == ["codec_model"]

    ids = text(MASK[1:2])["input_ids"]
    cache = run(fused.semantic, ids[:, :8], use_cache=True).cache
    assert_same(run(fused.semantic, ids[:, 8:], cache=cache).logits, run(stock.semantic, ids).logits[:, 8:])


def test_an_encoder_joined_to_a_decoder(ran):
    decoder = tiny("gpt2", "ForCausalLM", add_cross_attention=True)
    stock = transformers.EncoderDecoderModel(encoder=tiny("bert-generation"), decoder=decoder).eval()
    fused = reloom.fuse(copy.deepcopy(stock))
    inputs = text() | {"decoder_input_ids": text()["input_ids"][:, :4]}
    ran.clear()
    assert_same(run(fused, **inputs).logits, run(stock, **inputs).logits)
    assert ran["layers"] == LAYERS
