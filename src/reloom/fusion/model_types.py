"""Everything that differs between model types, one row for each."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from reloom.fusion import layer_shapes
from reloom.fusion.layer_shapes import Shape

Kind = Literal["encoder", "encoder-decoder", "decoder", "composite"]


@dataclass(frozen=True)
class Row:
    kind: Kind
    # These classes loop over encoder layers, and have one shape. Whatever lies outside them gets fast operators.
    stacks: Mapping[str, Shape] = field(default_factory=dict)
    # False where masked positions are still read: patches of an image, prompts of a diffusion model.
    skips_padding: bool = True
    # The model types of this type's own sub-models.
    parts: tuple[str, ...] = ()
    # Sub-modules to leave alone, each with the reason.
    excluded: Mapping[str, str] = field(default_factory=dict)
    # What optimum's BetterTransformerManager answered, for `reloom.bettertransformer`.
    nested: bool = True
    strict: bool = True

    @property
    def summary(self) -> str:
        layers = "layers" if self.kind == "decoder" else "encoder layers"
        layers += " that can skip padding" if self.skips_padding else ""
        parts = [layers] if self.stacks else []
        if self.kind != "encoder":
            parts.append("each sub-model" if self.kind == "composite" else "decoder operators")
        return ", ".join([*parts, *(f"not {name}" for name in self.excluded)])


def _decoder() -> Row:
    return Row("decoder", nested=False, strict=False)


def _speech(name: str) -> Row:
    return Row(
        "encoder", dict.fromkeys([f"{name}Encoder", f"{name}EncoderStableLayerNorm"], layer_shapes.WAV2VEC2)
    )


TABLE: dict[str, Row] = {
    "albert": Row("encoder", {"AlbertTransformer": layer_shapes.ALBERT}),
    "bark": Row(
        "composite",
        parts=("semantic", "coarse_acoustics", "fine_acoustics"),
        excluded={"codec_model": "the audio codec is made of convolutions and LSTMs"},
        nested=False,
    ),
    "bart": Row("encoder-decoder", {"BartEncoder": layer_shapes.BART}),
    "bert": Row("encoder", {"BertEncoder": layer_shapes.BERT}),
    "bert-generation": Row("encoder", {"BertEncoder": layer_shapes.BERT}),
    "blenderbot": Row(
        "encoder-decoder", {"BlenderbotEncoder": layer_shapes.MBART}, nested=False, strict=False
    ),
    "blip-2": Row(
        "composite",
        {"Blip2Encoder": layer_shapes.BLIP2},
        skips_padding=False,
        parts=("blip_2_vision_model", "blip_2_qformer"),
        strict=False,
    ),
    "bloom": _decoder(),
    "camembert": Row("encoder", {"CamembertEncoder": layer_shapes.BERT}),
    "clip": Row(
        "composite",
        {"CLIPEncoder": layer_shapes.CLIP},
        skips_padding=False,
        parts=("clip_text_model", "clip_vision_model"),
    ),
    "codegen": _decoder(),
    "data2vec-text": Row("encoder", {"Data2VecTextEncoder": layer_shapes.BERT}),
    "deberta-v2": Row("encoder", {"DebertaV2Model": layer_shapes.DEBERTA}),
    "deit": Row("encoder", {"DeiTModel": layer_shapes.VIT}, skips_padding=False),
    "dinov2": Row("encoder", {"Dinov2Encoder": layer_shapes.DINOV2}, skips_padding=False),
    "distilbert": Row("encoder", {"Transformer": layer_shapes.DISTILBERT}),
    "electra": Row("encoder", {"ElectraEncoder": layer_shapes.BERT}),
    "encoder-decoder": Row("composite"),
    "ernie": Row("encoder", {"ErnieEncoder": layer_shapes.BERT}),
    "eurobert": Row("encoder", {"EuroBertModel": layer_shapes.EUROBERT}),
    "fsmt": Row("encoder-decoder", {"FSMTEncoder": layer_shapes.FSMT}),
    "gemma3_text": Row("decoder", {"Gemma3TextModel": layer_shapes.GEMMA3}, nested=False, strict=False),
    "gpt2": _decoder(),
    "gpt_neo": _decoder(),
    "gpt_neox": _decoder(),
    "gptj": _decoder(),
    "gte": Row("encoder", {"GteModel": layer_shapes.NOMIC}),
    "hubert": _speech("Hubert"),
    "jina_embeddings_v3": Row("encoder", {"JinaEmbeddingsV3Model": layer_shapes.JINA}),
    "layoutlm": Row("encoder", {"LayoutLMEncoder": layer_shapes.BERT}),
    "llama": _decoder(),
    "m2m_100": Row("encoder-decoder", {"M2M100Encoder": layer_shapes.MBART}),
    "marian": Row("encoder-decoder", {"MarianEncoder": layer_shapes.BART}),
    "markuplm": Row("encoder", {"MarkupLMEncoder": layer_shapes.BERT}),
    "mbart": Row("encoder-decoder", {"MBartEncoder": layer_shapes.MBART}),
    "modernbert": Row("encoder", {"ModernBertModel": layer_shapes.MODERNBERT}),
    "mpnet": Row("encoder", {"MPNetEncoder": layer_shapes.MPNET}),
    "nomic_bert": Row("encoder", {"NomicBertModel": layer_shapes.NOMIC}),
    "opt": _decoder(),
    "pegasus": Row("encoder-decoder", {"PegasusEncoder": layer_shapes.MBART}, nested=False, strict=False),
    "prophetnet": Row("encoder-decoder", {"ProphetNetEncoder": layer_shapes.PROPHETNET}),
    "qwen2": _decoder(),
    "qwen3": Row("decoder", {"Qwen3Model": layer_shapes.QWEN3}, nested=False, strict=False),
    "rembert": Row("encoder", {"RemBertEncoder": layer_shapes.BERT_IN_TUPLES}),
    "roberta": Row("encoder", {"RobertaEncoder": layer_shapes.BERT}),
    "roc_bert": Row("encoder", {"RoCBertEncoder": layer_shapes.BERT}),
    "roformer": Row("encoder", {"RoFormerEncoder": layer_shapes.ROFORMER}),
    "siglip": Row(
        "composite",
        {"SiglipEncoder": layer_shapes.SIGLIP},
        skips_padding=False,
        parts=("siglip_text_model", "siglip_vision_model"),
    ),
    "splinter": Row("encoder", {"SplinterEncoder": layer_shapes.BERT}),
    "t5": Row("encoder-decoder", {"T5Stack": layer_shapes.T5}, nested=False, strict=False),
    "tapas": Row("encoder", {"TapasEncoder": layer_shapes.BERT_IN_TUPLES}),
    "vilt": Row("encoder", {"ViltEncoder": layer_shapes.VILT}),
    "vit": Row("encoder", {"ViTModel": layer_shapes.VIT}, skips_padding=False),
    "vit_mae": Row("encoder", {"ViTMAEModel": layer_shapes.VIT}, skips_padding=False),
    "vit_msn": Row("encoder", {"ViTMSNModel": layer_shapes.VIT}, skips_padding=False),
    "wav2vec2": _speech("Wav2Vec2"),
    "whisper": Row("encoder-decoder", {"WhisperEncoder": layer_shapes.MBART}, skips_padding=False),
    "xlm-roberta": Row("encoder", {"XLMRobertaEncoder": layer_shapes.BERT}),
    "yolos": Row("encoder", {"YolosEncoder": layer_shapes.YOLOS}, skips_padding=False),
}

REFUSED = {
    "glpn": "a convolution sits inside its feed-forward block, and another shrinks its keys and values",
}

_ROWS = {name: row for model_type, row in TABLE.items() for name in (model_type, *row.parts)}


def row_of(model_type: str) -> Row | None:
    return _ROWS.get(model_type)


def refusal(model_type: str) -> str | None:
    """Says why `model_type` cannot be fused, or None if it can."""
    if model_type in _ROWS:
        return None
    if model_type in REFUSED:
        return f"model type {model_type!r} cannot be fused: {REFUSED[model_type]}"
    close = difflib.get_close_matches(model_type.lower(), TABLE, n=1, cutoff=0.85)
    return (
        f"model type {model_type!r} cannot be fused: reloom has no description of its layers"
        + (f" (the nearest name is {close[0]!r})" if close else "")
        + "; `reloom fusable` lists the types that it knows, and a model of another is fused if its layers match one"
    )
