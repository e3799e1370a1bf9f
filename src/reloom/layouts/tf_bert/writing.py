"""Writes a folder like those that Google released, for `--init_checkpoint`."""

from reloom.containers.tf_bundle import bundle_files
from reloom.families.models.bert import BERT
from reloom.families.placing import pack
from reloom.layouts.base import Options, Written
from reloom.layouts.bert_config import GELUS, as_family, config_file, note_lacking
from reloom.layouts.plain_bert import as_plain_bert
from reloom.layouts.shards import into_shards
from reloom.layouts.tf_bert.folders import TRACKER
from reloom.layouts.tf_bert.names import SCHEMA
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.output import OutputFile

_LAYOUT = "tf-bert"
_PREFIX = "bert_model.ckpt"
_ACTIVATIONS = (*GELUS, "relu", "tanh", "linear")


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    model = as_plain_bert(model, _LAYOUT, remarks)
    activation = model.described(_LAYOUT)["activation"]
    model = as_family(model, BERT, activation if activation in _ACTIVATIONS else "gelu", _LAYOUT)
    _note_heads(model, remarks)
    if activation == "gelu":
        remarks.note(
            "The model has the exact GELU. bert_config.json cannot say so, and Google's code since February 2019 "
            "computes the tanh form, which is within bfloat16's rounding of it."
        )
    if (dtype := model.dtype) and dtype != FLOAT32:
        remarks.note(
            f"Google's code restores only float32, so load it with code that builds {dtype.name} variables."
        )
    packed = pack(model, SCHEMA, _LAYOUT)
    tensors = {name: tensor for name, (tensor, _) in packed.items()}
    shards = into_shards(tensors, options.max_shard_size) if options.max_shard_size else [tensors]
    remarks.facts |= {"checkpoint": _PREFIX, "data shards": len(shards)}
    tracker = f'model_checkpoint_path: "{_PREFIX}"\nall_model_checkpoint_paths: "{_PREFIX}"\n'
    settings: dict[str, object] = {"hidden_act": "gelu" if activation in GELUS else activation}
    if "token_head" in model.described(_LAYOUT).parts:  # the two kinds of classifier have the same names
        settings["architectures"] = model.hf_config()["architectures"]
    files = [
        *bundle_files(_PREFIX, shards),
        config_file(model, **settings),
        OutputFile(TRACKER, [tracker.encode()], makes_loadable=True),
    ]
    return Written(model, files, {name: roles for name, (_, roles) in packed.items()})


def _note_heads(model: Model, remarks: Remarks) -> None:
    structure = model.described(_LAYOUT)
    note_lacking(structure, "pooler", SCHEMA, "Google's BERT", remarks)
    if "lm_head" in structure.parts:
        note_lacking(structure, "next_sentence", SCHEMA, "Google's pre-training model", remarks)
    if "token_head" in structure.parts:
        remarks.note(
            "Google's code has no token classifier. The head has the names of its sequence classifier, as in the "
            "taggers that were made from that, so load it with one of those."
        )
