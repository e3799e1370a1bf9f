"""Writes a run folder that LiBai's projects/MT5 builds and loads: it alone has both kinds of logit scale."""

from dataclasses import replace

from reloom.containers.oneflow import oneflow_files
from reloom.errors import ReloomError
from reloom.families.placing import pack
from reloom.layouts.base import Options, Written
from reloom.layouts.libai.config import RELATIVE_DISTANCE, WRITTEN_CLASS, run_config
from reloom.layouts.libai.folders import CONFIG, TRACKER, WEIGHTS
from reloom.layouts.libai.names import MT5_PREFIX, schema
from reloom.model.differences import describe_losses, differences
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, WORDS
from reloom.model.structure import Structure
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import BFLOAT16, FLOAT32
from reloom.tensor.output import OutputFile

_CHECKPOINT = "model_final"


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    structure = model.described("libai")
    _require_expressible(structure, model)
    model = _without_bfloat16(model, remarks)
    names = schema(MT5_PREFIX)
    packed = pack(model, names, "libai")
    if structure["gated"] and structure.tied:
        packed[names.spellings(OUTPUT)[0]] = (model.weights[WORDS], (WORDS,))
        remarks.note("LiBai's mt5 cannot tie its LM head, so it gets a copy of the embedding.")
    remarks.facts |= {"class": WRITTEN_CLASS, "prefix": MT5_PREFIX, "checkpoint": _CHECKPOINT}
    files = oneflow_files(f"{_CHECKPOINT}/{WEIGHTS}", {name: tensor for name, (tensor, _) in packed.items()})
    # LiBai opens every entry of the checkpoint's own folder as weights, so all else lies above it.
    files.append(OutputFile(CONFIG, [run_config(structure, model.hf_config())]))
    files.append(OutputFile(TRACKER, [_CHECKPOINT.encode()], makes_loadable=True))
    return Written(model, files, {name: roles for name, (_, roles) in packed.items()})


def _require_expressible(structure: Structure, model: Model) -> None:
    if structure.kind != "encoder-decoder":
        raise ReloomError(f"The libai layout holds T5 and mT5 only, not {model.config.get('model_type')}.")
    if "lm_head" not in structure.parts:
        raise ReloomError("LiBai cannot express this model: it has no LM head, and LiBai's always has one.")
    nearest = structure.changed(
        decoder_layers=structure["layers"],
        relative_distance=RELATIVE_DISTANCE,
        activation="gelu_new" if structure["gated"] else "relu",
        tied=structure.tied or not structure["gated"],
        other={},
    )
    if losses := differences(structure, nearest):
        raise ReloomError(f"LiBai cannot express this model:{describe_losses(losses)}")


def _without_bfloat16(model: Model, remarks: Remarks) -> Model:
    widened = {
        role: cast(tensor, FLOAT32, role)
        for role, tensor in model.weights.items()
        if tensor.dtype == BFLOAT16
    }
    if widened:
        remarks.change(f"{len(widened):,} tensors widened to float32, since OneFlow loads no bfloat16")
    return replace(model, weights={**model.weights, **widened})
