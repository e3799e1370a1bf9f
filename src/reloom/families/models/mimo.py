"""MiMo, which is Qwen2 with prediction layers. Its code lives beside its weights."""

from reloom.families.models.qwen import LATER_LAYERS_SLIDE
from reloom.families.tables.decoder import decoder_family
from reloom.model.config import Key
from reloom.model.packing import Rule
from reloom.model.schema import within
from reloom.model.tower import PREDICTIONS

_PREFIX = "model.mtp_layers.{}."
_PREDICTION = [
    Rule("token_layernorm", "embedding_norm"),
    Rule("hidden_layernorm", "hidden_norm"),
    Rule("input_proj", "projection", swapped=True),  # it takes the hidden state first
    Rule("final_layernorm", "final_norm"),
]

MIMO = decoder_family(
    "mimo",
    "MiMo",
    [LATER_LAYERS_SLIDE, Key("num_nextn_predict_layers", "prediction_layers", default=0)],
    defaults={"num_key_value_heads": 32},
    outside=within(_PREFIX, PREDICTIONS + "prediction.", _PREDICTION),
    predictions=_PREFIX,
    qkv_bias=True,
)
