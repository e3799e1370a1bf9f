"""Gives a saved model the prediction layer that the published ones have and transformers does not build."""

import re

import torch

from tests.files import config_of, editing_json, editing_tensors

_QWEN = ("mtp.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), "fc")
_DEEPSEEK = (("enorm", "hnorm", "final_layernorm"), "eh_proj")
_COUNT = {"num_nextn_predict_layers": 1}
# Its prefix; the layers whose attention and feed-forward block it resembles; the prefix, norms and projection of what
# it has beside those; and its keys in the config.
_FORMS = {
    "qwen3_5_moe": ("mtp.layers.0.", 3, 3, *_QWEN, {"mtp_num_hidden_layers": 1}),
    "qwen3_5_text": ("mtp.layers.0.", 3, 3, *_QWEN, {"mtp_num_hidden_layers": 1}),
    "exaone_moe": ("mtp.layers.0.", 3, 0, *_QWEN, _COUNT),
    "mimo": (
        *("model.mtp_layers.0.", 3, 3, "model.mtp_layers.0."),
        *(("token_layernorm", "hidden_layernorm", "final_layernorm"), "input_proj", _COUNT),
    ),
    "mimo_v2_flash": ("model.mtp.layers.0.", 1, 0, "model.mtp.layers.0.", *_DEEPSEEK, {}),
    "deepseek_v3": (
        "model.layers.4.",
        3,
        3,
        "model.layers.4.",
        ("enorm", "hnorm", "shared_head.norm"),
        "eh_proj",
        _COUNT,
    ),
    "deepseek_v4": ("mtp.0.", 0, 1, "mtp.0.", ("enorm", "hnorm", "norm"), "h_proj", _COUNT),
    "bailing_moe_v2": ("model.layers.4.", 3, 3, "model.layers.4.", *_DEEPSEEK, _COUNT),
}


def with_prediction_layer(folder):
    model_type, generator = config_of(folder)["model_type"], torch.Generator().manual_seed(3)
    if model_type == "nemotron_h":
        return _with_two_single_blocks(folder, generator)
    prefix, attention, feed, outer, norms, projection, keys = _FORMS[model_type]
    with editing_tensors(folder) as tensors:
        shapes = {
            re.sub(r".*layers\.\d\.", prefix, name): t.shape
            for name, t in tensors.items()
            if f".layers.{feed if '.mlp.' in name or '.ffn.' in name else attention}." in name
        }
        if model_type == "mimo_v2_flash":
            shapes[f"{prefix}pre_mlp_layernorm.weight"] = shapes.pop(
                f"{prefix}post_attention_layernorm.weight"
            )
        shapes |= {f"{outer}{name}.weight": (24,) for name in norms} | {
            f"{outer}{projection}.weight": (24, 48)
        }
        if model_type == "deepseek_v4":
            shapes |= {f"{outer}{name}_proj.weight": (24, 24) for name in "eh"}
            shapes |= {
                f"{outer}hc_head_{name}": tensors[f"model.hc_head.hc_{name}"].shape
                for name in ("fn", "base", "scale")
            }
        for name, shape in sorted(shapes.items()):
            tensors[name] = torch.randn(shape, generator=generator) * 0.2
    with editing_json(folder / "config.json") as config:
        config.get("text_config", config).update(keys)
    return folder


def _with_two_single_blocks(folder, generator):
    """For a model whose third layer is attention, and whose second is a feed-forward block."""
    with editing_tensors(folder) as tensors:
        shapes = {f"0.{name}norm.weight": (24,) for name in "eh"} | {"1.final_layernorm.weight": (24,)}
        shapes["0.eh_proj.weight"] = (24, 48)
        for own, model in (("0.", "backbone.layers.2."), ("1.", "backbone.layers.1.")):
            shapes |= {name.replace(model, own): t.shape for name, t in tensors.items() if model in name}
        for name, shape in sorted(shapes.items()):
            tensors[f"mtp.layers.{name}"] = torch.randn(shape, generator=generator) * 0.2
    with editing_json(folder / "config.json") as config:
        feed = "moe" if "1.mixer.gate.weight" in shapes else "mlp"
        config.update(_COUNT, mtp_layers_block_type=["attention", feed])
    return folder
