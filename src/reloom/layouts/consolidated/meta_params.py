"""Between Meta's params.json and Hugging Face's keys."""

from itertools import product
from typing import Any

from reloom.families.request import Guess
from reloom.layouts.consolidated.params import require_known, shared_config, shared_params, stated
from reloom.model.config import Config
from reloom.model.structure import Structure
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOATS
from reloom.tensor.lazy import Tensor

MARKS = ("multiple_of", "ffn_dim_multiplier", "use_scaled_rope")
FIRST_THETA = 10000.0  # Llama 1 and 2 have no key for it.
# Meta's code fixes these for `use_scaled_rope`.
SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

_SIZES_OF_3_1 = {(4096, 32), (8192, 80), (16384, 126)}  # Meta's configs for these have its code's factor.
_FIRST_VOCABULARY = 32000
_VISION, _QUANTISED = "Llama 3.2 Vision", "a quantised Llama"
_REFUSED = {
    **dict.fromkeys(("moe_args", "vision_args", "nope_layer_interval", "use_qk_norm"), "Llama 4"),
    **dict.fromkeys(("vision_chunk_size", "vision_num_cross_attention_layers", "vision_model"), _VISION),
    **dict.fromkeys(("quantization_args", "lora_args"), _QUANTISED),
}
_HARMLESS = ("vision_max_num_chunks",)  # It applies only with a vision_chunk_size.


def config_of(params: Config) -> dict[str, Any]:
    """Gives only what the file states, so a scaled rope has no `rope_scaling`."""
    require_known(params, (*MARKS, *_HARMLESS, "rope_freq_base"), _REFUSED)
    config = shared_config({"rope_theta": params.get("rope_freq_base"), **params})
    multiplier, multiple = (
        stated(params, "ffn_dim_multiplier", float, 1.0),
        stated(params, "multiple_of", int, 256),
    )
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    config["intermediate_size"] = stated(
        params, "hidden_dim", int, _ffn_size(config["hidden_size"], multiplier, multiple)
    )
    if stated(params, "use_scaled_rope", bool, False):
        del config["rope_scaling"]
    if params.get("max_seq_len") is not None:
        config["max_position_embeddings"] = stated(params, "max_seq_len", int)
    return config


def _ffn_size(hidden_size: int, multiplier: float, multiple: int) -> int:
    return -(-int(multiplier * (8 * hidden_size // 3)) // multiple) * multiple


def unstated(config: Config, frequencies: Tensor | None) -> dict[str, Any]:
    """Gives what the file leaves out: a value where the model's generation settles it, and else a `Guess`."""
    is_scaled = "rope_scaling" not in config
    is_first = not is_scaled and (
        _have_first_theta(frequencies, config["head_dim"])
        if frequencies
        else config.get("vocab_size") == _FIRST_VOCABULARY
    )
    theta = config.get("rope_theta", FIRST_THETA if is_first else 500000.0)
    lengths = {FIRST_THETA: 2048 if config["rms_norm_eps"] == 1e-6 else 4096, 1e6: 16384}
    return {
        "rope_theta": theta
        if is_first
        else Guess(
            theta, "params.json has no rope_theta, which is 10000 in Llama 2's code and 500000 in Llama 3's."
        ),
        "rope_scaling": dict(SCALING)
        if (config["hidden_size"], config["num_hidden_layers"]) in _SIZES_OF_3_1
        else Guess(
            dict(SCALING),
            "params.json does not state the factor of use_scaled_rope. Meta's code has 8, but Meta's Hugging Face "
            "configs for Llama 3.2 have 32. --config takes the published model's.",
        ),
        "max_position_embeddings": Guess(
            131072 if is_scaled else lengths.get(theta, 8192),
            "params.json does not state the length of the context.",
            harmless=True,
        ),
    }


def _have_first_theta(frequencies: Tensor, head_size: int) -> bool:
    """The last is the most telling, and was stored in 16 bits."""
    if frequencies.shape != (head_size // 2,) or frequencies.dtype not in FLOATS or head_size < 4:
        return False
    last = float(cast(frequencies, FLOAT32, "rope.freqs").read()[-1])
    return bool(abs(last * FIRST_THETA ** (1 - 2 / head_size) - 1) < 0.01)


def params_for(structure: Structure, is_llama2: bool) -> dict[str, Any]:
    """Llama 2's code fails on a key that it does not know, and Code Llama's knows rope_theta."""
    params, hidden_size, size = shared_params(structure), structure["hidden_size"], structure["ffn_size"]
    published = product((1.0, 1.3, 1.2, 1.5), (256, 1024, 4096))
    multiplier, multiple = next(
        (pair for pair in published if _ffn_size(hidden_size, *pair) == size),
        ((size + 0.5) / (8 * hidden_size // 3), 1),
    )
    params |= {"multiple_of": multiple} | ({"ffn_dim_multiplier": multiplier} if multiplier != 1 else {})
    if is_llama2 and params["rope_theta"] == FIRST_THETA:
        del params["rope_theta"]
    if not is_llama2 and (structure["rope_scaling"] or {}).get("rope_type") == SCALING["rope_type"]:
        params["use_scaled_rope"] = True
    return params
