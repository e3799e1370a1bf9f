"""Between Mistral's params.json and Hugging Face's keys."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.request import Guess
from reloom.families.tables.windows import FULL, SLIDING
from reloom.layouts.consolidated.params import require_known, shared_config, shared_params, stated
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config
from reloom.model.rope import yarn_attention_factor
from reloom.model.structure import MAX_LAYERS, Structure
from reloom.model.vision_settings import section

MARKS = ("head_dim", "moe", "yarn", "vision_encoder", "multimodal", "sliding_window", "model_type")

_SPAN, _LENGTH, _GROWTH = "original_max_position_embeddings", "max_position_embeddings", "llama_4_scaling"
_TOWER_EPS = 1e-5  # Mistral's code fixes it.
_WINDOWS = ("sliding_window", "_sliding_window")
_MAPPED = (*MARKS, *_WINDOWS, _LENGTH, _GROWTH, "tied_embeddings", "activation")
_HARMLESS = ("dtype",)
_REFUSED = {
    **dict.fromkeys(
        ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
        "a model with latent attention, such as Mistral Large 3",
    ),
    **dict.fromkeys(("quantization", "quantization_config"), "a quantised model"),
    "multimodal": "a model with audio, such as Voxtral",
    "lora": "a model with unmerged LoRA layers",
}
_MIXTURE = {"num_experts": "num_local_experts", "num_experts_per_tok": "num_experts_per_tok"}
_TOWER_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_channels",
    "image_size",
    "patch_size",
)
_PROJECTOR = {"mm_projector_id": "patch_merge", "add_pre_mm_projector_layer_norm": True}
_OF_THE_PROCESSOR = ("image_break_token_id", "image_end_token_id", "max_image_size")
_CLASSES = {"mistral": "Mistral", "mixtral": "Mixtral", "ministral3": "Ministral3"}


def config_of(params: Config) -> dict[str, Any]:
    """Gives the language model's keys that the file states."""
    if (kind := stated(params, "model_type", str, "transformer")) != "transformer":
        raise ReloomError(
            f"params.json has the model_type {kind:.40}, and reloom reads only a transformer in this layout."
        )
    require_known(params, (*_MAPPED, *_HARMLESS), _REFUSED)
    config: dict[str, Any] = shared_config(params) | {
        "model_type": "mistral",
        "intermediate_size": stated(params, "hidden_dim", int),
        "hidden_act": stated(params, "activation", str, "silu"),
    }
    if params.get("tied_embeddings") is not None:
        config["tie_word_embeddings"] = stated(params, "tied_embeddings", bool)
    for key in (key for key in ("max_seq_len", _LENGTH) if params.get(key) is not None):
        config[_LENGTH] = stated(params, key, int)
    config |= _windows(params, config["num_hidden_layers"]) | _rope(params)
    if mixture := section(params, "moe"):
        require_known(mixture, _MIXTURE, within="moe.")
        if config["model_type"] != "mistral":
            raise ReloomError(f"params.json has both moe and {_GROWTH}, and no model of transformers has.")
        config |= {"model_type": "mixtral"} | {
            key: stated(mixture, own, int) for own, key in _MIXTURE.items()
        }
    if "layer_types" in config and (config["model_type"] != "mistral" or params.get("vision_encoder")):
        raise ReloomError(
            "params.json has a sliding_window for some layers, which transformers has only in Ministral."
        )
    return config | {"architectures": [f"{_CLASSES[config['model_type']]}ForCausalLM"]}


def _windows(params: Config, layers: int) -> dict[str, Any]:
    """A list is repeated over the layers. Some published files have the number as text."""
    given = next((params[key] for key in _WINDOWS if params.get(key) is not None), None)
    pattern = [
        None if each is None else stated({_WINDOWS[0]: _number(each)}, _WINDOWS[0], int)
        for each in (given if isinstance(given, list) else [given])
    ]
    if not pattern or layers % len(pattern) or layers > MAX_LAYERS or len(set(pattern) - {None}) > 1:
        raise ReloomError(
            f"The sliding_window of params.json must have one size, in a pattern that fills {layers:,} layers."
        )
    types = [SLIDING if each else FULL for each in pattern] * (layers // len(pattern))
    window = {"sliding_window": next(filter(None, pattern), None)}
    return window | ({"layer_types": types} if len(set(types)) > 1 else {})


def _number(value: object) -> object:
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 19 else value


def _rope(params: Config) -> dict[str, Any]:
    yarn, growth = section(params, "yarn"), section(params, _GROWTH)
    require_known(yarn, ("factor", _SPAN, "alpha", "beta", "apply_scale"), within="yarn.")
    require_known(growth, ("beta", _SPAN), within=f"{_GROWTH}.")
    if growth and stated(growth, _SPAN, int) != yarn.get(_SPAN):
        raise ReloomError(f"transformers has {_GROWTH} only beside a yarn with the same {_SPAN}.")
    if not yarn:
        return {}
    scaling = {
        "rope_type": "yarn",
        "factor": stated(yarn, "factor", float),
        _SPAN: stated(yarn, _SPAN, int),
        "beta_fast": stated(yarn, "beta", float, 32.0),
        "beta_slow": stated(yarn, "alpha", float, 1.0),
    }
    if not stated(
        yarn, "apply_scale", bool, True
    ):  # The two cancel, as in Mistral's own Hugging Face configs.
        scaling |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    if not growth:
        return {"rope_scaling": scaling}
    return {
        "model_type": "ministral3",
        "rope_scaling": scaling | {f"{_GROWTH}_beta": stated(growth, "beta", float)},
    }


def unstated(config: Config) -> dict[str, Any]:
    return {
        "rope_theta": Guess(
            10000.0 if config["sliding_window"] else 1e6,
            "params.json has no rope_theta. Mistral 7B v0.1 was trained with 10000, and Mixtral with 1000000.",
        ),
        _LENGTH: Guess(32768, "params.json does not state the length of the context.", harmless=True),
    }


def with_tower(text: dict[str, Any], params: Config) -> dict[str, Any]:
    """Gives the whole model's config, where the file has a vision_encoder."""
    if not (tower := section(params, "vision_encoder")):
        return text
    mapped = ("rope_theta", "image_token_id", "adapter_bias", "spatial_merge_size")
    require_known(tower, (*_TOWER_SIZES, *mapped, *_PROJECTOR, *_OF_THE_PROCESSOR), within="vision_encoder.")
    if any(tower.get(key) != value for key, value in _PROJECTOR.items()) or text["model_type"] == "mixtral":
        raise ReloomError(
            "params.json has a vision_encoder that is not Mistral 3's, such as Pixtral's, which transformers runs "
            "as a LLaVA. Take the model's Hugging Face files."
        )
    if text["rms_norm_eps"] != _TOWER_EPS:
        raise ReloomError(
            f"Mistral's projector has a norm with an epsilon of {_TOWER_EPS}, where transformers takes the language "
            f"model's, which is {text['rms_norm_eps']}."
        )
    vision: dict[str, Any] = {key: stated(tower, key, int) for key in _TOWER_SIZES}
    return {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        "vision_config": vision
        | {"hidden_act": "silu", "rope_theta": stated(tower, "rope_theta", float, 10000.0)},
        "tie_word_embeddings": text["tie_word_embeddings"],
        "image_token_index": stated(tower, "image_token_id", int, 10),
        "multimodal_projector_bias": stated(tower, "adapter_bias", bool, True),
        "spatial_merge_size": stated(tower, "spatial_merge_size", int, 1),
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
    }


def params_for(structure: Structure) -> dict[str, Any]:
    params = shared_params(structure) | {
        "head_dim": structure["head_size"],
        _LENGTH: structure["max_positions"],
    }
    params |= {"hidden_dim": structure["ffn_size"], "tied_embeddings": structure.tied}
    if window := max(structure.each("window")):
        types = structure.other.get("layer_types")
        params["sliding_window"] = (
            [window if kind == SLIDING else None for kind in types] if types else window
        )
    if structure.has(Experts):
        params["moe"] = {
            "num_experts": structure["experts"],
            "num_experts_per_tok": structure["experts_per_token"],
        }
    if (scaling := structure["rope_scaling"]) and scaling["rope_type"] == "yarn":
        params["yarn"] = {key: scaling[key] for key in ("factor", _SPAN)} | {
            "beta": scaling.get("beta_fast") or 32,
            "alpha": scaling.get("beta_slow") or 1,
            "apply_scale": yarn_attention_factor(scaling) != 1,
        }
    if structure["query_growth"]:
        params[_GROWTH] = {"beta": structure["query_growth"], _SPAN: structure["query_growth_span"]}
    if tower := structure["vision_config"]:
        links = structure["vision_links"]
        params["vision_encoder"] = (
            {key: tower[key] for key in _TOWER_SIZES}
            | _PROJECTOR
            | {
                "rope_theta": tower.get("rope_theta", 10000.0),
                "max_image_size": tower["image_size"],
                "image_token_id": links["image_token_index"],
                "adapter_bias": links["multimodal_projector_bias"],
                "spatial_merge_size": links["spatial_merge_size"],
            }
        )
    return params
