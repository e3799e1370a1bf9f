"""The model: a Llama whose feed-forward block has one input matrix, with the gate last, and a scale on the logits."""

from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class LanternConfig(LlamaConfig):
    model_type = "lantern"
    ffn_width: int = 256
    logit_scale: float = 1.0


class FeedForward(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.widen = nn.Linear(config.hidden_size, 2 * config.ffn_width, bias=False)
        self.narrow = nn.Linear(config.ffn_width, config.hidden_size, bias=False)

    def forward(self, hidden):
        up, gate = self.widen(hidden).chunk(2, dim=-1)
        return self.narrow(up * nn.functional.silu(gate))


class LanternForCausalLM(LlamaForCausalLM):
    config_class = LanternConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = FeedForward(config)
        self.lm_head.register_forward_hook(lambda head, inputs, logits: logits * config.logit_scale)
        self.post_init()
