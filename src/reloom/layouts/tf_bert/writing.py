"""Writes a folder like those that Google released, for `--init_checkpoint`."""

from reloom.containers.tf_bundle import bundle_files
from reloom.families.bert import BERT
from reloom.families.placing import pack
from reloom.layouts.base import Options, Written
from reloom.layouts.bert_config import GELUS, as_family, config_file, note_lacking
from reloom.layouts.shards import into_shards
from reloom.layouts.tf_bert.folders import TRACKER
from reloom.layouts.tf_bert.names import SCHEMA
from reloom.model.ledger import Remarks
from reloom.model.model import Model
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.output import OutputFile

_LAYOUT = "tf-bert"
_PREFIX = "bert_model.ckpt"
_ACTIVATIONS = (*GELUS, "relu", "tanh", "linear")


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    activation = model.described(_LAYOUT)["activation"]
    model = as_family(model, BERT, activation if activation in _ACTIVATIONS else "gelu", _LAYOUT)
    model = _with_googles_heads(model, remarks)
    if activation == "gelu":
        remarks.warnings.append(
            "The model has the exact GELU. bert_config.json cannot say so, and Google's code since February 2019 "
            "computes the tanh form, which moves the outputs slightly."
        )
    if narrow := sorted({tensor.dtype.name for tensor in model.tensors.values() if tensor.dtype != FLOAT32}):
        remarks.warnings.append(
            f"The weights stay {' and '.join(narrow)}, but Google's code restores only float32: see --dtype fp32."
        )
    packed = pack(model, SCHEMA, _LAYOUT)
    tensors = {name: tensor for name, (tensor, _) in packed.items()}
    shards = into_shards(tensors, options.max_shard_size) if options.max_shard_size else [tensors]
    remarks.facts |= {"checkpoint": _PREFIX, "data shards": len(shards)}
    tracker = f'model_checkpoint_path: "{_PREFIX}"\nall_model_checkpoint_paths: "{_PREFIX}"\n'
    files = [
        *bundle_files(_PREFIX, shards),
        config_file(model, hidden_act="gelu" if activation in GELUS else activation),
        OutputFile(TRACKER, [tracker.encode()], makes_loadable=True),
    ]
    return Written(model, files, {name: roles for name, (_, roles) in packed.items()})


def _with_googles_heads(model: Model, remarks: Remarks) -> Model:
    structure = model.described(_LAYOUT)
    note_lacking(structure, "pooler", SCHEMA, "Google's BERT", remarks)
    if "lm_head" in structure.parts:
        note_lacking(structure, "next_sentence", SCHEMA, "Google's pre-training model", remarks)
    if "token_head" not in structure.parts:
        return model
    # Under the classifier's names, Google's code would take it for a classifier of whole sequences.
    remarks.warnings.append("Google's BERT has no token classifier, so that head is left out.")
    kept = structure.changed(parts=structure.parts - {"token_head"}, labels=0)
    return model.reduced_to(kept, remarks, "Google's BERT has no place for it")
