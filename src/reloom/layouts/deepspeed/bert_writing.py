"""Writes DeepSpeed's BERT as the engine's folder, with no optimizer state."""

from dataclasses import replace

from reloom.containers.torch_file import torch_file_parts
from reloom.families.placing import pack
from reloom.layouts.base import Options, Written
from reloom.layouts.bert_config import config_file, note_lacking
from reloom.layouts.deepspeed.arithmetic import PADDED_KEY, VOCAB_MULTIPLE, as_deepspeed_bert
from reloom.layouts.deepspeed.folders import MODEL_FILE, TRACKER
from reloom.layouts.deepspeed.names import Layers, schema
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, VOCABULARY_ROLES, WORDS
from reloom.tensor.output import OutputFile

_TAG = "global_step0"
_CONFIG_ACTIVATIONS = {"gelu_new": "gelu", "silu": "swish"}
# What `load_checkpoint` reads when it is told to leave the optimizer and scheduler alone.
_COUNTERS = {
    "global_steps": 0,
    "global_samples": 0,
    "skipped_steps": 0,
    "dp_world_size": 1,
    "mp_world_size": 1,
}


def write(layers: Layers, model: Model, options: Options, remarks: Remarks) -> Written:
    layout = f"deepspeed-{layers}"
    model = as_deepspeed_bert(model, layers, remarks)
    structure = model.described(layout)
    names = schema(layers, structure["norm_place"])
    note_lacking(structure, "pooler", names, "DeepSpeed's BERT", remarks)

    rows = structure["vocab_size"] + -structure["vocab_size"] % (options.pad_vocab_multiple or VOCAB_MULTIPLE)
    padded = {role: t.pad_rows(rows) if role in VOCABULARY_ROLES else t for role, t in model.weights.items()}
    packed = pack(replace(model, weights=padded), names, layout)
    if "lm_head" in structure.parts:  # the same tensor, and so one storage
        packed[names.spellings(OUTPUT)[0]] = packed[names.spellings(WORDS)[0]]
    remarks.facts |= {"layers": layers, "norms": f"{structure['norm_place']}-LN", "padded vocabulary": rows}

    content = {"module": {name: tensor for name, (tensor, _) in packed.items()}, **_COUNTERS}
    settings = {
        "hidden_act": _CONFIG_ACTIVATIONS.get(structure["activation"], structure["activation"]),
        "pre_layer_norm": structure["norm_place"] == "pre",
        PADDED_KEY: rows,
    }
    if structure["labels"]:  # the two kinds of classifier have the same names
        settings["architectures"] = model.hf_config()["architectures"]
    files = [
        OutputFile(f"{_TAG}/{MODEL_FILE}", torch_file_parts(content)),
        config_file(model, **settings),
        OutputFile(TRACKER, [_TAG.encode()], makes_loadable=True),
    ]
    return Written(model, files, {name: roles for name, (_, roles) in packed.items()})
