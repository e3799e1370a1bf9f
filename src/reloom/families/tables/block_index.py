"""The keys of MiniMax-M3's index, which transformers and the published config spell in two ways."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables.windows import FULL, layer_types
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.layering import per_layer
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

MODULES = {"q_proj": "query", "k_proj": "key", "q_norm": "query_norm", "k_norm": "key_norm"}
PUBLISHED, _MARKS = "sparse_attention_config", "sparse_attention_freq"
_INDEXED = ("minimax_m3_sparse", "indexed_attention")  # Newer releases of transformers still read the first.
# By setting, these are transformers' key, the published one, which overrides it, and the default.
_KEYS = {
    "index_heads": ("index_n_heads", "sparse_num_index_heads", 4),
    "index_head_size": ("index_head_dim", "sparse_index_dim", 128),
    "index_block_size": ("index_block_size", "sparse_block_size", 128),
    "index_blocks": ("index_topk_blocks", "sparse_topk_blocks", 16),
    "index_local_blocks": ("index_local_blocks", "sparse_local_block", 1),
}


def marks_in(config: Config, key: str, layers: int, usual: int) -> list[int]:
    marks = config.get(key) or [usual] * layers
    if not isinstance(marks, list) or len(marks) != layers or any(mark not in (0, 1) for mark in marks):
        raise ReloomError(f"The setting {key} must list a 0 or a 1 for {layers} layers.")
    return marks


def read_sizes(config: Config) -> Fields:
    published = section(config, PUBLISHED)
    return {
        name: setting(published, other, int, setting(config, key, int, default))
        for name, (key, other, default) in _KEYS.items()
    }


def _read(config: Config, fields: Fields) -> Fields:
    published = {} if config.get("layer_types") else section(config, PUBLISHED)
    marks = marks_in(published, _MARKS, fields["layers"], 0)
    types = layer_types(
        config, fields, (FULL, *_INDEXED), lambda layer: _INDEXED[0] if marks[layer] else FULL
    )
    return read_sizes(config) | {"indexed": per_layer(kind != FULL for kind in types)}


def _write(structure: Structure) -> dict[str, Any]:
    types = [_INDEXED[0] if indexed else FULL for indexed in structure.each("indexed")]
    return {key: structure[name] for name, (key, _, _) in _KEYS.items()} | {"layer_types": types}


def with_published_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Serving engines read only these. Those that transformers lacks are kept as the source has them."""
    marks = [int(kind != FULL) for kind in config["layer_types"]]
    published = {"use_sparse_attention": any(marks), **section(config, PUBLISHED)}
    published |= {other: config[key] for key, other, _ in _KEYS.values()}
    return config | {PUBLISHED: published | {_MARKS: marks, "sparse_disable_index_value": marks}}


SETTINGS = Derived(("layer_types", *(key for key, _, _ in _KEYS.values())), _read, _write)
