"""Inkling 2's names as they were published, and as transformers has them in memory."""

from reloom.families.live_names import FUSED_EXPERTS
from reloom.model.packing import Pack, Rule
from reloom.model.roles import OUTPUT
from reloom.model.schema import within
from reloom.model.tower import LAYERS

# Each role has its published name and its name in memory.
_ATTENTION = {
    "query": ("wq_du", "q_proj.linear"),
    "query_scale.weight": ("q_l2_clip.scale", "q_proj.norm.scale"),
    "distance": ("wr_du", "relative_position_bias.linear"),
    "distance_scale.weight": ("rel_l2_clip.scale", "relative_position_bias.norm.scale"),
    "distance_table.weight": ("rel_logits_proj.proj", "relative_position_bias.proj"),
    "gate": ("gate_attn", "o_proj.gate_proj"),
    "sink": ("attn_sink_proj", "sink_proj"),
    "output": ("wo_ud", "o_proj.linear"),
}
for _role, _letter in (("key", "k"), ("value", "v")):
    _stored, _live = f"{_letter}_sconv", f"{_letter}_proj.sconv"
    _ATTENTION |= {
        _role: (f"w{_letter}_dv", f"{_letter}_proj.linear"),
        f"{_role}_conv": (_stored, f"{_live}.conv1d"),
        f"{_role}_kernel.weight": (f"{_stored}.static_w", f"{_live}.static_weight"),
        f"{_role}_kernel_change.weight": (f"{_stored}.weight_proj", f"{_live}.weight_proj.weight"),
    }
_LAYER = {
    **{
        f"attention.{role}": (f"attn.{stored}", f"self_attn.{live}")
        for role, (stored, live) in _ATTENTION.items()
    },
    **{
        f"attention.{role}_input_norm": (f"{role[0]}_input_norm", f"{role[0]}_input_layernorm")
        for role in ("query", "key", "value")
    },
    "attention.norm": ("attn_norm", "input_layernorm"),
    "attention.output_conv": ("attn_sconv", "post_attention_convolution.conv1d"),
    "moe.norm": ("mlp_norm", "post_attention_layernorm"),
    "moe.router.weight": ("mlp.gate.weight", "mlp.gate.weight"),
    "moe.selection.bias": ("mlp.gate.bias", "mlp.gate.e_score_correction_bias"),
    "moe.output_conv": ("mlp_sconv", "post_mlp_convolution.conv1d"),
}
_EXPERT = "moe.experts.{}."
_EXPERTS = [
    Rule(
        "mlp.experts.w13_weight",
        Pack(f"{_EXPERT}gate.weight", f"{_EXPERT}up.weight", per="row"),
        stacked=True,
    ),
    Rule("mlp.experts.w2_weight", f"{_EXPERT}down.weight", stacked=True),
]

STORED = [
    Rule("model.embed", "embedding.words"),
    Rule("model.embed_norm", "embedding.norm"),
    *within(
        "model.layers.{}.", LAYERS, [*(Rule(name, role) for role, (name, _) in _LAYER.items()), *_EXPERTS]
    ),
    Rule("model.attn_res.attn_queries.{}", f"{LAYERS}attention.depth_query.weight", first_layer=1),
    Rule("model.attn_res.mlp_queries.{}", f"{LAYERS}moe.depth_query.weight"),
    Rule("model.attn_res.output_query", f"{LAYERS}moe.final_depth_query.weight"),
]
_LIVE_LAYER = [
    *(Rule(name, role) for role, (_, name) in _LAYER.items()),
    *FUSED_EXPERTS,
    Rule("attention_input.query", "attention.depth_query.weight"),
    Rule("mlp_input.query", "moe.depth_query.weight"),
]
LIVE = [
    Rule("model.embed_tokens", "embedding.words"),
    Rule("model.embed_tokens.embed_norm", "embedding.norm"),
    *within("model.layers.{}.", LAYERS, _LIVE_LAYER),
    Rule("model.final_input.query", f"{LAYERS}moe.final_depth_query.weight"),
    Rule("lm_head.weight", OUTPUT, unpadded=True),
]

_TOWER_LAYER = {
    "ln_1": "layernorm_before",
    "ln_2": "layernorm_after",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}
_TOWER_LAYER |= {"ls_1.gamma": "lambda_1", "ls_2.gamma": "lambda_2"}
_TOWER = {
    "backbone.": "",
    "backbone.embeddings.position_embedding": "embeddings.position_embedding.weight",
    "backbone.ln_pre": "pre_layernorm",
    **{f"backbone.layers.{{}}.{role}": f"layers.{{}}.{name}" for role, name in _TOWER_LAYER.items()},
    "proj_in": "merger.linear_1",
    "proj_out": "merger.linear_2",
}
LIVE_TOWER = [Rule(f"vision_tower.{name}", role) for role, name in _TOWER.items()]
