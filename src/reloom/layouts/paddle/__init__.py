"""PaddleNLP: config.json, and .pdparams or safetensors files, single or sharded."""

from reloom.families.models.bert_kin import BERT_KIN
from reloom.layouts.base import Layout
from reloom.layouts.options import MAX_SHARD_SIZE
from reloom.layouts.paddle.folders import CONFIGS, FILES, recognise
from reloom.layouts.paddle.names import CLASSES
from reloom.model.deferred import OnFirstUse

PADDLE = Layout(
    name="paddle",
    summary="PaddleNLP; written as .pdparams",
    families=[*CLASSES, *BERT_KIN],
    recognise=recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    options=[MAX_SHARD_SIZE],
    marks=CONFIGS,
    files=FILES,
)
