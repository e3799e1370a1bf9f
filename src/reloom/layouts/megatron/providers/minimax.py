"""MiniMax-M3's provider. It keeps the index as frozen tensors beside the language model, and never runs it."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables import block_index
from reloom.layouts.megatron.providers.base import Provider, expert_layers
from reloom.layouts.megatron.providers.renaming import LANGUAGE_MODEL, Renaming
from reloom.layouts.megatron.providers.vision import tower_row
from reloom.model.blocks.indexed_attention import IndexedAttention
from reloom.model.config import Config, Derived, Fields, Key, Usually
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS
from reloom.model.vision import VISION
from reloom.model.vision_settings import section

_LISTED, _SOURCE = "lightning_indexer_layers", "hf_config_dict"
_TOKENS = {"image_token_index": "image_token_id", "video_token_index": "video_token_id"}


def _read_index(args: Config, fields: Fields) -> Fields:
    """Only the config that the run started from records how the index chooses."""
    if not isinstance(listed := args.get(_LISTED) or [], list):
        raise ReloomError(f"The run's {_LISTED} must list layers.")
    indexed = per_layer(layer in listed for layer in range(fields["layers"]))
    return block_index.read_sizes(section(section(args, _SOURCE), "text_config")) | {"indexed": indexed}


def _write_index(structure: Structure) -> dict[str, Any]:
    return {
        _LISTED: [layer for layer, indexed in enumerate(structure.each("indexed")) if indexed],
        _SOURCE: {"text_config": block_index.with_published_keys(block_index.SETTINGS.write(structure))},
        **{key: structure["vision_config"][key] for key in ("spatial_merge_size", "temporal_patch_size")},
    }


MINIMAX_M3 = Provider(
    classes=[
        "minimax_m3.minimax_m3_bridge.MiniMaxM3VLModelProvider",
        "minimax_m3.minimax_m3_config.MiniMaxM3VLModelConfig",
    ],
    specs=["minimax_m3.minimax_m3_bridge.minimax_m3_block_spec"],
    states_spec=True,
    fixed={"vision": "minimax", "mixer": IndexedAttention},
    settings=[
        tower_row("minimax", "minimax_m3_vl", "MiniMaxM3VLVisionConfig", _TOKENS, hidden_act=None),
        Derived((_LISTED, _SOURCE), _read_index, _write_index),
        Key("index_n_heads", "index_heads", default=4),
        Key("index_head_dim", "index_head_size", default=128),
        Usually("multimodal_projector_bias", True),
        expert_layers(are_alike=False),
    ],
    tower=[
        Rule("vision_tower.vision_model.", VISION + "tower."),
        Rule("multi_modal_projector.", VISION + "projector."),
        Rule("patch_merge_mlp.", VISION + "merger."),
        *(
            Rule(f"lightning_indexers.{{}}.{n}", f"{LAYERS}attention.index_{r}")
            for n, r in block_index.MODULES.items()
        ),
    ],
    renaming=Renaming(prefix=LANGUAGE_MODEL),
    lacks=["--pp"],
    numbers_layers=True,
)
