"""What GPT-2 and the BERT-like families share."""

from reloom.errors import ReloomError
from reloom.model.config import Config, Derived, Fields

BIASES = {"qkv_bias": True, "attention_output_bias": True, "mlp_bias": True}


def _read_heads(config: Config, fields: Fields) -> Fields:
    hidden_size, heads = fields["hidden_size"], fields["heads"]
    if hidden_size % heads:
        raise ReloomError(
            f"The hidden size, {hidden_size}, is not a multiple of the {heads} attention heads."
        )
    return {"kv_heads": heads, "head_size": hidden_size // heads}


EQUAL_HEADS = Derived((), _read_heads)
