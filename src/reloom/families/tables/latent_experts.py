"""Nemotron-H's experts, which have no gate and may work on a narrow latent."""

from reloom.families.tables.decoder import MLP, restated
from reloom.families.tables.mixtures import grouped_routing
from reloom.model.config import Key, Setting
from reloom.model.packing import Rule
from reloom.model.schema import within

KEYS: list[Setting] = [
    Key("n_routed_experts", "experts", default=8, also="num_local_experts"),
    Key("num_experts_per_tok", "experts_per_token", default=2),
    Key("moe_intermediate_size", "expert_size", default=7688),
    Key("moe_shared_expert_intermediate_size", "shared_expert_size", default=7688),
    Key("moe_latent_size", "expert_latent_size", default=0, null=0),
    restated("n_shared_experts", lambda structure: 1),
    *grouped_routing(groups=1, top_groups=1, scale=1.0),
]

RULES = [
    Rule("gate", "moe.router"),
    Rule("gate.e_score_correction_bias", "moe.selection.bias"),
    Rule("fc1_latent_proj", "moe.latent_down"),
    Rule("fc2_latent_proj", "moe.latent_up"),
    *within("experts.{}.", "moe.experts.{}.", MLP),
    *within("shared_experts.", "moe.shared.", MLP),
]
LIVE = [
    Rule(f"mixer.experts.{part}_proj", f"moe.experts.{{}}.{part}.weight", stacked=True)
    for part in ("up", "down")
]
