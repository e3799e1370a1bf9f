"""Google's BERT on TensorFlow 1, and whatever kept its variable names."""

from reloom.families.models.bert_kin import BERT_KIN
from reloom.layouts.base import Layout
from reloom.layouts.bert_config import read_given_config
from reloom.layouts.options import MAX_SHARD_SIZE
from reloom.layouts.tf_bert.folders import FILES, recognise, saves
from reloom.model.deferred import OnFirstUse
from reloom.tensor.dtypes import FLOAT32

TF_BERT = Layout(
    name="tf-bert",
    summary="Google's TensorFlow BERT",
    families=["bert", *BERT_KIN],
    recognise=recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    read_config=read_given_config,
    options=[MAX_SHARD_SIZE],
    dtype=FLOAT32,
    marks=FILES,
    files=FILES,
    saves=saves,
)
