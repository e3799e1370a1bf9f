"""MaxText's names and shapes, and which layers lie together in one array."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from reloom.layouts.maxtext.settings import PERIODS
from reloom.model.blocks.mlp import Mlp
from reloom.model.packing import Binding, Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS
from reloom.tensor.boxes import Shape

_SCALE = (".scale", "")
_MLP = {"wi_0": "gate", "wi_1": "up", "wo": "down"}
_PROJECTIONS = {"query": "query", "key": "key", "value": "value", "out": "output"}
_LATENT = {
    "query": "query_direct",
    "wq_a": "query_down",
    "wq_b": "query_up",
    "wkv_a": "kv_down",
    "wkv_b": "kv_up",
}
_NORMS_WITHIN = {"query_norm": "query_norm", "key_norm": "key_norm"}
_NORMS_WITHIN |= {"q_norm": "query_latent_norm", "kv_norm": "kv_latent_norm"}
_NORMS = {
    "attention.norm": "pre_self_attention_layer_norm",
    "mlp.norm": "post_self_attention_layer_norm",
    "moe.norm": "post_self_attention_layer_norm",
}
_GEMMAS_NORMS = {
    "attention.norm": "pre_self_attention_norm",
    "attention.output_norm": "post_self_attention_norm",
    "mlp.norm": "pre_ffw_norm",
    "mlp.output_norm": "post_ffw_norm",
}
_EXPERTS = {"mixtral": "MoeBlock_0", "deepseek": "DeepSeekMoeBlock_0.MoeBlock_0", "gpt_oss": "GptOssMlp"}
_PREDICTION_NORMS = {
    "embedding_norm": "embedding_norm",
    "hidden_state_norm": "hidden_norm",
    "final_norm": "final_norm",
}
_IN_A_LAYER = re.compile(r"layers\.[0-9]+\.(\w+)(.*)")


def _schema(block: str) -> Schema:
    attention = "GptOssAttention." if block == "gpt_oss" else "self_attention."
    experts = _EXPERTS.get(block, "moe_block")
    norms = _GEMMAS_NORMS if block.startswith("gemma") else _NORMS
    projections = [*_PROJECTIONS.items(), *_LATENT.items()]
    layer = [
        *(Rule(name, role, suffixes=_SCALE) for role, name in norms.items()),
        *(_kernel(attention + name, f"attention.{role}") for name, role in projections),
        *(
            Rule(attention + name, f"attention.{role}", suffixes=_SCALE)
            for name, role in _NORMS_WITHIN.items()
        ),
        Rule(f"{attention}sinks", "attention.sinks.weight"),
        *(_kernel(f"mlp.{name}", f"mlp.{role}") for name, role in _MLP.items()),
        *(
            _kernel(f"DeepSeekMoeBlock_0.shared_experts.{name}", f"moe.shared.{role}")
            for name, role in _MLP.items()
        ),
        _kernel(f"{experts}.gate", "moe.router"),
        Rule(f"{experts}.gate.bias", "moe.selection.bias"),
        *(
            Rule(
                f"{experts}.{name}",
                f"moe.experts.{{}}.{role}",
                transposed=True,
                stacked=True,
                suffixes=("", "_bias"),
            )
            for name, role in _MLP.items()
        ),
        *(Rule(name, f"prediction.{role}", suffixes=_SCALE) for name, role in _PREDICTION_NORMS.items()),
        _kernel("projection", "prediction.projection"),
    ]
    return Schema(
        Rule("token_embedder.embedding", "embedding.words.weight"),
        Rule("decoder.decoder_norm", "final_norm", suffixes=_SCALE),
        _kernel("decoder.logits_dense", "lm_head.output"),
        *within(LAYERS, LAYERS, layer),
    )


def _kernel(name: str, role: str) -> Rule:
    return Rule(name, role, transposed=True, suffixes=(".kernel", ".bias"))


@dataclass(frozen=True)
class Parameter:
    """One of MaxText's arrays. Its `name` is the path that follows `params.params`."""

    name: str
    bindings: Sequence[Binding]  # It has one for each layer, if it is scanned.
    is_scanned: bool

    @property
    def roles(self) -> list[str]:
        return [role for binding in self.bindings for role in binding.roles]

    @property
    def is_trained(self) -> bool:
        return self.bindings[0].slots[0].trained

    def heads_axis(self) -> int | None:
        """Gives the axis of one layer's tensor that MaxText splits into heads and their size."""
        binding = self.bindings[0]
        if binding.roles[0].endswith("attention.output.weight"):
            return 0
        is_split = "head" in binding.slots[0].axes and not binding.roles[0].endswith("sinks.weight")
        return len(binding.shape) - 1 if is_split else None

    def layer_shape(self, structure: Structure) -> Shape:
        shape, axis = self.bindings[0].shape, self.heads_axis()
        if axis is None:
            return shape
        heads = self.bindings[0].slots[0].axes.get("head", structure["heads"])
        return (*shape[:axis], heads, shape[axis] // heads, *shape[axis + 1 :])

    def shape(self, structure: Structure, scan_axis: int) -> Shape:
        shape = self.layer_shape(structure)
        return (*shape[:scan_axis], len(self.bindings), *shape[scan_axis:]) if self.is_scanned else shape


def parameters(structure: Structure, block: str, is_scanned: bool) -> list[Parameter]:
    found: dict[tuple[str, bool], list[Binding]] = {}
    dense = structure.each("feed").count(Mlp)
    for binding in _schema(block).bind(structure, "maxtext"):
        name, is_stacked = binding.name, False
        if binding.layer is not None and (parts := _IN_A_LAYER.fullmatch(name)):
            module, rest = parts.groups()
            if binding.layer >= structure["layers"]:
                name = _in_prediction(binding.layer - structure["layers"] + 1, module, binding) + rest
            else:
                place, is_stacked = _place(block, binding.layer, structure["layers"], dense, is_scanned)
                ending = ("_local", "_global")[binding.layer % 2] if block == "gemma2" else ""
                name = f"decoder.{place}.{module}{ending}{rest}"
        found.setdefault((name, is_stacked), []).append(binding)
    return [Parameter(name, bindings, is_stacked) for (name, is_stacked), bindings in found.items()]


def _in_prediction(number: int, module: str, binding: Binding) -> str:
    inner = module if ".prediction." in binding.roles[0] else f"transformer_layer.{module}"
    return f"mtp_block.mtp_layer_{number}.mtp_{number}_{inner}"


def _place(block: str, layer: int, layers: int, dense: int, is_scanned: bool) -> tuple[str, bool]:
    """Gives the module that holds a layer, and whether that is a stack of several."""
    stack, number = "layers", layer // 2 if block == "gemma2" else layer
    if block == "deepseek":
        stack, number = ("dense_layers", layer) if layer < dense else ("moe_layers", layer - dense)
    if not is_scanned:
        return f"{stack}_{number}", False
    if block in ("gemma3", "gpt_oss"):
        is_left_over = layer >= layers - layers % PERIODS[block]
        return (
            f"layers{'_remainder' if is_left_over else ''}.layers_{layer % PERIODS[block]}",
            not is_left_over,
        )
    return stack, True


def is_scanned(names: Sequence[str]) -> bool:
    return not any(re.match(r"decoder\.(dense_|moe_)?layers_[0-9]+\.", name) for name in names)
