"""The providers of EXAONE 4 and K-EXAONE."""

from reloom.errors import ReloomError
from reloom.families.tables import exaone_prediction
from reloom.families.tables.windows import FULL, SLIDING, layer_types
from reloom.layouts.megatron.providers.base import Provider, expert_layers
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.layering import in_layer, per_layer

_LOSS_SCALE = {"mtp_loss_scaling_factor": 0.1}  # Megatron's default. With the provider's, None, it fails.


def _read_layers(args: Config, fields: Fields) -> Fields:
    """Its own lists override Megatron's window."""
    layers, windows, limits = range(fields["layers"]), args.get("sliding_windows"), args.get("swiglu_limits")
    if limits and limits != [0] * len(layers):
        raise ReloomError("The run's swiglu_limits clamp some layers, which reloom has no counterpart for.")
    if fields["prediction_layers"] and not args.get(exaone_prediction.TYPES):
        raise ReloomError(f"The run has a prediction layer, but no {exaone_prediction.TYPES} to describe it.")
    if windows is None:
        types = layer_types(args, fields, (FULL, SLIDING), lambda layer: SLIDING)
        windows = [in_layer(fields, layer).get("window", 0) * (types[layer] == SLIDING) for layer in layers]
    if not isinstance(windows, list) or len(windows) != len(layers):
        raise ReloomError(
            f"The run's sliding_windows should have a size for each of its {len(layers)} layers."
        )
    return {"window": per_layer(setting({"sliding_windows": n}, "sliding_windows", int, 0) for n in windows)}


EXAONE4 = Provider(
    specs=["exaone.exaone4.exaone4_provider.exaone4_layer_spec"],
    fixed={"mixer": Attention, "feed": Mlp, "input_norms": False, "output_norms": True},
)

# Without its prediction layer, K-EXAONE is one of Megatron-LM's own models.
EXAONE_MOE = Provider(
    classes=[
        "exaone.exaone_moe.exaone_moe_provider.ExaoneMoeModelProvider",
        "exaone.exaone_moe.exaone_moe_config.ExaoneMoeModelConfig",
    ],
    specs=["exaone.exaone_moe.exaone_moe_provider.build_exaone_moe_layer_spec"],
    fixed={"mixer": Attention},
    settings=[
        Derived(
            ("layer_types", "sliding_windows", "swiglu_limits"), _read_layers, lambda structure: _LOSS_SCALE
        ),
        exaone_prediction.SETTINGS,
        expert_layers(are_alike=False),
    ],
)
