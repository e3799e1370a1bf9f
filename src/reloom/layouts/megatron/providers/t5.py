"""The provider of T5. With relative positions and an unscaled softmax, it computes transformers' T5 v1.1."""

from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers.base import Provider
from reloom.layouts.megatron.providers.gemma import ACTIVATION
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.model.config import Config, Derived, Fields, Key
from reloom.model.structure import Structure

INNER_HEAD = "lm_head.output_layer"

_POSITIONS = "position_embedding_type"
# It hands neither of the first two to its model, which therefore has the defaults.
_IDLE = ("relative_attention_num_buckets", "relative_attention_max_distance", "seq_length_dec")


def _read(args: Config, fields: Fields) -> Fields:
    if args.get(_POSITIONS) != "relative" or args.get("softmax_scale") != 1 or fields["tied"]:
        raise ReloomError(
            "transformers has Megatron's T5 only with relative positions, a softmax_scale of 1 and an untied head."
        )
    return {"decoder_layers": fields["layers"]}


def _write(structure: Structure) -> dict[str, Any]:
    """A tied head would get a bias."""
    return {
        _POSITIONS: "relative",
        "softmax_scale": 1.0,
        "num_layers": structure["decoder_layers"],
        "untie_embeddings_and_output_weights": True,
        "max_position_embeddings": 512,  # the length that T5 is trained at, which limits nothing
        "apply_rope_fusion": False,
        "bias_gelu_fusion": False,
    }


T5 = Provider(
    classes=["t5_provider.T5ModelProvider"],
    fixed={"kind": "encoder-decoder", "positions": "relative", "scaled_attention": False}
    | {"relative_buckets": 32, "relative_distance": 128, "qk_norm": False},
    settings=[
        ACTIVATION,
        Derived((_POSITIONS, "softmax_scale", *_IDLE), _read, _write),
        Key("encoder_num_layers", "layers"),
    ],
    assumed={_POSITIONS: "none"},
    renaming=Renaming(second_names={"output_layer": INNER_HEAD}),
    lacks=["--pp"],
    numbers_layers=True,
)
