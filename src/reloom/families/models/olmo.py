"""OLMo 2, OLMo 3 and FlexOlmo, which norm the output of each block, and their queries and keys across all heads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reloom.errors import Unmapped
from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables.decoder import UNUSED, decoder_family, read_rope_scaling
from reloom.families.tables.mixtures import EXPERTS_OF_INTERMEDIATE_SIZE
from reloom.families.tables.windows import FULL, SLIDING, of_both_kinds, window_by_layer_types
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.family import Family
from reloom.model.layering import in_layer, per_layer
from reloom.model.packing import Rule
from reloom.model.rope import with_flat_rope
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

_THETA = 500000.0
_BY_KIND = "rope_parameters"
_UNSCALED = {"rope_type": "default"}


def _family(
    model_type: str, stem: str, settings: Sequence[Setting], defaults: Mapping[str, Any], **fixed: Any
) -> Family:
    return decoder_family(
        model_type,
        stem,
        [ATTENTION_BIAS, *settings],
        [
            Rule("post_attention_layernorm", "attention.output_norm"),
            Rule("post_feedforward_layernorm", "mlp.output_norm"),
            Rule("post_feedforward_layernorm", "moe.output_norm"),
        ],
        {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, **defaults},
        qk_norm=True,
        qk_norm_across_heads=True,
        input_norms=False,
        output_norms=True,
        **fixed,
    )


def _respelt(config: Config) -> dict[str, Any]:
    """Moves the rope of the layers without a window to the keys of transformers 4, which transformers 5 reads too."""
    by_kind = section(config, _BY_KIND)
    if by_kind.keys() - {FULL, SLIDING}:
        return dict(config)  # for which `_read_rope` refuses it
    scaling = {**section(by_kind, FULL), **section(config, "rope_scaling")}
    flat = {key: value for key, value in config.items() if key != _BY_KIND}
    flat = with_flat_rope(flat | {"rope_scaling": scaling} if scaling else flat)
    local = section(by_kind, SLIDING)
    return flat | {_BY_KIND: {FULL: dict(_UNSCALED), SLIDING: {**_UNSCALED, **local}}} if local else flat


def _read_rope(config: Config, fields: Fields) -> Fields:
    """Only the layers without a window are scaled."""
    by_kind = section(config, _BY_KIND)
    local = with_flat_rope({_BY_KIND: dict(section(by_kind, SLIDING))})
    if by_kind.keys() - {FULL, SLIDING} or local.get("rope_scaling"):
        raise Unmapped(f"The setting {_BY_KIND} must be by kind of layer, and scale only full attention.")
    slides = [bool(in_layer(fields, layer)["window"]) for layer in range(fields["layers"])]
    if any(slides) and "rope_theta" not in local and fields["rope_theta"] != _THETA:
        raise Unmapped(
            f"The layers with a window have the rope_theta {fields['rope_theta']:g} in transformers 4, and "
            f"{_THETA:g} in transformers 5. Say which with "
            f"""--set '{_BY_KIND}={{"{SLIDING}": {{"rope_theta": VALUE}}}}'."""
        )
    theta = setting(local, "rope_theta", float, _THETA)
    scaling = read_rope_scaling(None, None, {**config, _BY_KIND: None}, fields).get("rope_scaling")
    return {
        "rope_theta": per_layer(theta if each else fields["rope_theta"] for each in slides),
        "rope_scaling": per_layer(None if each else scaling for each in slides),
    }


def _write_rope(structure: Structure) -> dict[str, Any]:
    theta, local = of_both_kinds(structure, "rope_theta")
    scaling = dict(of_both_kinds(structure, "rope_scaling")[0] or {})
    by_kind = {
        FULL: (scaling or _UNSCALED) | {"rope_theta": theta},
        SLIDING: _UNSCALED | {"rope_theta": local},
    }
    # The published spelling is enough where every release of transformers reads it alike.
    is_published = theta == local == _THETA
    return {"rope_theta": theta, "rope_scaling": scaling or None} | (
        {} if is_published else {_BY_KIND: by_kind}
    )


OLMO2 = _family("olmo2", "Olmo2", [], {})

OLMO3 = replace(
    _family(
        "olmo3",
        "Olmo3",
        [
            window_by_layer_types(4096, lambda layer: SLIDING if (layer + 1) % 4 else FULL),
            Derived(("rope_scaling", _BY_KIND), _read_rope, _write_rope),
        ],
        {"rope_theta": _THETA, "rope_scaling": UNUSED},
    ),
    respelt=_respelt,
)

FLEX_OLMO = _family(
    "flex_olmo",
    "FlexOlmo",
    [
        Key("num_experts", "experts", default=7, also="num_local_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=5),
        Key("norm_topk_prob", "router_normalised", default=False),
        EXPERTS_OF_INTERMEDIATE_SIZE,
    ],
    {"max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_theta": _THETA},
    feed=Experts,
)
