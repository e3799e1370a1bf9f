"""Makes a small config, and a small model, of any type that transformers has."""

import copy
import re
from contextlib import contextmanager

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

_LAYERS = re.compile(r"(.*_)?(num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth|num_blocks)")
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": 101,
    r"(.*_)?(num_key_value_heads|num_kv_heads|kv_n_heads|n_head_kv)": 2,
    r"(.*_)?(attention_heads|num_heads|n_heads?)": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|top_k": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 4,
    r"(.*_)?(head_dim|d_kv|d_head|head_size|kv_channels)": 8,
    r".*_rank|.*state_size|.*d_state": 12,
    r"moe_intermediate_size|expert_.*size": 20,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|n_inner|mlp_dim|dff).*": 48,
    r".*(hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|embedding_dim|hidden_dim|_width).*|dim": 32,
    r"max_position_embeddings|n_positions": 64,
}
_MOST_VALUES = 3_000_000
_HEADS = ("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "QUESTION_ANSWERING")
_MAIN = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")


def _named_for(tasks, model_type):
    found = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(model_type) for task in tasks)
    return [name if isinstance(name, str) else name[0] for name in found if name]


TEXT_TYPES = [name for name in sorted(transformers.CONFIG_MAPPING.keys()) if _named_for(_MAIN, name)]


def main_class(model_type):
    return _named_for(_MAIN, model_type)[0]


def other_classes(model_type):
    return _named_for(_HEADS, model_type)


def shallow(config, layers=3):
    """Keeps one layer of each kind, as far as `layers` goes."""
    config = {key: shallow(value) if _is_section(key, value) else value for key, value in config.items()}
    counts = {key: count for key, count in config.items() if _LAYERS.fullmatch(key) and type(count) is int}
    listed = [key for key, value in config.items() if type(value) is list and len(value) in counts.values()]
    listed = [key for key in listed if len(config[key]) > layers]
    kinds = [repr([config[key][n : n + 1] for key in listed]) for n in range(max(counts.values(), default=0))]
    kept = sorted(sorted(range(len(kinds)), key=lambda n: kinds.index(kinds[n]) != n)[:layers])
    if "per_layer_config" in config:
        config["per_layer_config"] = {
            str(kept.index(int(n))): own for n, own in config["per_layer_config"].items() if int(n) in kept
        }
    config |= {key: [config[key][n % len(config[key])] for n in kept] for key in listed}
    return config | {key: min(count, layers) for key, count in counts.items()}


def _is_section(key, value):
    return (
        isinstance(value, dict)
        and key != "per_layer_config"
        and ("model_type" in value or key.endswith("config"))
    )


def narrow(config):
    found = {}
    for key, value in config.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if _is_section(key, value):
            value = narrow(value)
        elif re.search("token_(id|index)$|_idx$|^pad_index", key) and type(value) in (int, list):
            value = value if type(value) is int and value < 3 else 100 if "image" in key else 2
        elif type(value) is int and size:
            value = min(value, size)
        found[key] = value
    if config.get("num_key_value_heads", 0) == config.get("num_attention_heads"):
        found["num_key_value_heads"] = found["num_attention_heads"]
    return found


def config_of(model_type, stated):
    return transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(stated))


def usual(model_type):
    return shallow(transformers.CONFIG_MAPPING[model_type]().to_dict()) | {"model_type": model_type}


@contextmanager
def without_values():
    with torch.device("meta"), no_init_weights():
        yield


def for_class(kind, config):
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return next((part for part in (config, *parts) if type(part) is kind.config_class), config)


def tiny(model_type, class_name):
    """Raises whatever transformers does if these sizes do not suit the type."""
    kind, stated = getattr(transformers, class_name), narrow(usual(model_type))
    with without_values():
        if (
            sum(p.numel() for p in kind(for_class(kind, config_of(model_type, stated))).parameters())
            > _MOST_VALUES
        ):
            raise ValueError("It stays large.")
    config = for_class(kind, config_of(model_type, stated))
    config.architectures, config._experts_implementation = [class_name], "eager"
    torch.manual_seed(0)
    model = kind(config).eval()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += torch.randn(parameter.shape) * 0.1
    return model
