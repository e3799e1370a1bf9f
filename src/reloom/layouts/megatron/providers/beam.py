"""Beam's provider, which builds a hybrid model with two layers for each of Beam's."""

from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers.base import Provider, paired_layers
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.layouts.megatron.tables.base import is_on
from reloom.model.blocks.depth_scaled import DepthScaledAttention
from reloom.model.config import Config, Derived, Fields, Key
from reloom.model.layering import in_layer
from reloom.model.structure import Structure

# transformers has no way to turn these off.
_ALWAYS = (
    "attention_output_gate_bias",
    "post_self_attn_layernorm",
    "post_mlp_layernorm",
    "depth_scaled_residual",
)
_GROWTH, _FORMAT = "ssmax", "expert_weight_format"


def _read(args: Config, fields: Fields) -> Fields:
    has_unrotated = not all(in_layer(fields, layer).get("rotated", True) for layer in range(fields["layers"]))
    for name in (*_ALWAYS, _GROWTH) if has_unrotated else _ALWAYS:
        if not is_on(args, name):
            raise ReloomError(f"The run's {name} is off, and transformers' Beam always has it.")
    if args.get(_FORMAT) not in (None, "bf16"):
        raise ReloomError(f"The run's {_FORMAT} keeps its experts packed, which reloom does not read.")
    return {}


def _write(structure: Structure) -> dict[str, Any]:
    grows = not all(structure.each("rotated"))
    return dict.fromkeys(_ALWAYS, True) | paired_layers(structure) | {_GROWTH: grows}


BEAM = Provider(
    classes=["beam.beam_provider.BeamModelProvider", "beam.beam_config.BeamModelConfig"],
    fixed={"mixer": DepthScaledAttention, "output_norms": True},
    settings=[
        Derived((*_ALWAYS, _GROWTH, _FORMAT, "moe_router_fp32_params"), _read, _write),
        Key("final_logit_softcapping", "logit_cap", default=0.0, null=0.0),
    ],
    renaming=Renaming(layers_for_each=2),
    only_for=["mixer"],
    lacks=["--pp"],
    numbers_layers=True,
)
