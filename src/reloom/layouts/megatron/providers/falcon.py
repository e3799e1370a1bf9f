"""The provider of Falcon-H1."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.models.falcon_h1 import MULTIPLIERS
from reloom.layouts.megatron.providers.base import UNSTRETCHED, Provider
from reloom.layouts.megatron.tables import mamba2
from reloom.model.blocks.attention_and_mamba import AttentionAndMamba
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.structure import Structure

# They only initialise, or choose a kernel's tiles.
_IDLE = ("A_init_dist", "A_init_range", "conv_init", "expand", "chunk_size", "falconh1_stack_spec")
_IDLE_STEPS = ("dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor")
_WHOLE_LAYERS = {"use_mamba": True, "use_attention": True, "use_mlp": True, "falconh1_ratio": 1.0}
_MIXER = {"conv_bias": True, "D_has_hdim": False, "norm_before_gate": False}


def _read(args: Config, fields: Fields) -> Fields:
    if (fields.get("rope_scaling") or {}).get("rope_type") not in (None, "linear"):
        raise ReloomError(
            "The run stretches its positions in a way that its provider's own rotation ignores."
        )
    return {"mamba_norm_eps": 1e-5 if setting(args, "rmsnorm", bool, True) else 0.0}


def _write(structure: Structure) -> dict[str, Any]:
    is_linear = (structure["rope_scaling"] or {}).get("rope_type") == "linear"
    own = {
        "rmsnorm": structure["mamba_norm_eps"] > 0,
        "bias_gelu_fusion": False,
    }  # its MLP rejects the fusion
    return own | ({} if is_linear else UNSTRETCHED | {"position_embedding_type": "rope"})


FALCON_H1 = Provider(
    classes=["falcon_h1.falconh1_provider.FalconH1ModelProvider"],
    specs=["falcon_h1.falconh1_provider.get_default_falconh1_stack_spec"],
    fixed={"mixer": AttentionAndMamba, "feed": Mlp, "qk_norm": False},
    settings=[
        *mamba2.SIZES,
        Key("d_conv", "mamba_kernel", default=4),
        Derived(("rmsnorm", *_IDLE, *_IDLE_STEPS), _read, _write),
        *(Usually(key, usual) for key, usual in (_WHOLE_LAYERS | _MIXER).items()),
        MULTIPLIERS,
    ],
    only_for=["multipliers"],
    lacks=["--vpp", "--stage-layers"],
    numbers_layers=True,
)
