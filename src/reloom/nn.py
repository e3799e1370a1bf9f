"""PyTorch layers. Needs the `torch` extra."""

from reloom.expert_choice.functional import expert_choice_moe
from reloom.expert_choice.layer import ExpertChoiceMoE
from reloom.expert_choice.routing import Routing

__all__ = ["ExpertChoiceMoE", "Routing", "expert_choice_moe"]
