"""Reads one of MaxText's saves."""

import re
from dataclasses import replace

from reloom.containers.orbax import Tree
from reloom.errors import Misfit, ReloomError, some
from reloom.families.request import Request
from reloom.layouts.maxtext import folders, names, optimizer_reading
from reloom.layouts.maxtext.arrays import roles_in, scan_axis
from reloom.layouts.maxtext.describing import described
from reloom.layouts.maxtext.folds import Folds, usual_dtype
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Difference
from reloom.model.training import TRAINING_STATE
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

ABSENT_CHUNKS = Difference(
    "absent-chunks",
    "An older Orbax stored no chunk that held only zeros, so a chunk that a copy has lost would be read as zeros too.",
    "Make sure that the save was copied whole, and accept it.",
)

_STATE = re.compile(r"step|opt_state(\..*)?")
_RANDOM = re.compile(r"nnx_aux\..*\b(rngs|dropout)\..*")
_WEIGHT = re.compile(r"(?:params\.(?:params\.|MoEBiasVar\.)?|nnx_aux\.model\.)(.*?)(?:\.value)?")


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    save, remarks = folders.save_at(path), ledger.remarks
    tree = Tree(folders.tree_folder(save))
    remarks.facts["iteration"] = save.name
    for name in tree.leaves:
        if _RANDOM.fullmatch(name) or (_STATE.fullmatch(name) and not request.optimizer):
            remarks.dropped[name.partition(".")[0]] = f"{TRAINING_STATE}, not read"
    arrays = tree.arrays(
        name for name in tree.leaves if not (_STATE.fullmatch(name) or _RANDOM.fullmatch(name))
    )
    ledger.add({name: array.tensor() for name, array in arrays.items()})
    stored = {found[1]: name for name in ledger.tensors if (found := _WEIGHT.fullmatch(name))}
    _require_one_stack(list(stored), save)
    run = described(save, request, any(name.startswith("mtp_block.") for name in stored), remarks)
    structure = run.structure
    remarks.facts["scanned"] = is_scanned = names.is_scanned(list(stored))
    parameters = names.parameters(structure, run.flags["decoder_block"], is_scanned)
    if missing := [parameter.name for parameter in parameters if parameter.name not in stored]:
        others = stored.keys() - {parameter.name for parameter in parameters}
        raise Misfit(
            f"The save lacks {len(missing)} of the arrays that a {run.family.model_type} with these settings has: "
            f"{some(missing, 3)}." + (f"\nNo rule places these: {some(sorted(others), 3)}." if others else "")
        )
    own = [(parameter, arrays[stored[parameter.name]]) for parameter in parameters]
    axis = scan_axis((each for each in own if each[0].is_trained), structure, run.flags["param_scan_axis"])
    weights: dict[str, Tensor] = {}
    origins: dict[str, tuple[str, ...]] = {}
    for parameter, array in own:
        ledger.take(name := stored[parameter.name])
        # An older MaxText took the selection bias for a parameter, and scanned it as one.
        its = axis if name.startswith("params.params.") else scan_axis([(parameter, array)], structure, 0)
        weights |= roles_in(parameter, array, structure, axis if parameter.is_trained else its, remarks)
        origins |= dict.fromkeys(parameter.roles, (name,))
    folds, usual = Folds(structure, run.flags), usual_dtype(weights)
    model = Model(
        structure=structure,
        weights={role: folds.unfolded(role, weights[role], usual) for role in structure.slots},
        config=run.config,
        family=run.family,
        origins=origins,
    )
    folds.record("taken out, multiplying", usual, remarks)
    if request.optimizer:
        model = replace(model, training=optimizer_reading.read(tree, parameters, axis, run, request, remarks))
    if tree.with_absent_chunks:
        remarks.differ(
            ABSENT_CHUNKS,
            f"Chunks of {some(tree.with_absent_chunks, 3)} are absent, and would be read as zeros.",
        )
    return model


def _require_one_stack(stored: list[str], save: Location) -> None:
    if any(name.startswith("decoder.pipeline_module.") for name in stored):
        raise ReloomError(f"{save} has its layers stacked by pipeline stage, which reloom does not read.")
    if not any(name.startswith("decoder.") for name in stored):
        raise ReloomError(
            f"{save} is a save of Orbax, but not of MaxText's pre-training: it has nothing under params.params.decoder."
        )
