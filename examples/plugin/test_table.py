from lantern.model import LanternConfig, LanternForCausalLM

from reloom.extend import prove


def tiny_lantern():
    """With sizes that all differ, so that no two axes can be mistaken for each other."""
    sizes = {"vocab_size": 101, "hidden_size": 24, "ffn_width": 44, "head_dim": 10}
    counts = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LanternForCausalLM(LanternConfig(**sizes, **counts))


def test_the_table_is_right():
    assert "transformers' LlamaForCausalLM" in prove(tiny_lantern())
