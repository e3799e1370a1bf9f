"""Sorts the flattened keys of a distributed checkpoint into weights, the optimizer's state and the rest."""

import re

from reloom.containers.dcp import METADATA, Dcp, read_dcp
from reloom.errors import ReloomError
from reloom.families.request import Request
from reloom.layouts.averages import EMA, LIGHTNINGS_LIVE, choose_in_lightning, is_average, with_picked_average
from reloom.layouts.one_save import judge_dcp
from reloom.model.ledger import Ledger
from reloom.storage.location import Location

_NESTS = r"(?:(?:app|state|checkpoint)\.)*"
OTHER_STATE = re.compile(
    rf"{_NESTS}(\w*optim\w*|opt|muon|adamw?|\w*schedul\w*|\w*scaler|MixedPrecision|rng\w*"
    r"|data_?loader\w*|train(er|ing)?_state|progress|(global_)?step|epoch|iteration)(?=\.|$)"
)
# torchtitan keeps its averages in the form of an optimizer.
_AVERAGES = re.compile(r"ema\.(state\..*\.ema_params|param_groups)\.")
_ADAM_STEP = re.compile(r"\.state\..+\.step$")


def read_keys(folder: Location, request: Request, ledger: Ledger) -> Dcp:
    """Puts the weights in the ledger. Without `--optimizer`, only the steps of the state are looked at."""
    if not (folder / METADATA).is_file():
        raise ReloomError(
            f"{folder / METADATA} is missing. Either the save did not finish, or a copy of `*` left it behind."
        )

    def skips(key: str) -> bool:
        if _AVERAGES.match(key):
            return not is_average(ledger.pick)
        return not (request.optimizer or _ADAM_STEP.search(key)) and bool(OTHER_STATE.match(key))

    judge_dcp(dcp := read_dcp(folder, skips), folder, ledger.remarks)
    weights = {key: tensor for key, tensor in dcp.tensors.items() if not OTHER_STATE.match(key)}
    for key in (*dcp.skipped, *dcp.objects, *dcp.tensors.keys() - weights.keys()):
        if _AVERAGES.match(key):
            ledger.drop(EMA, "training state, which --pick ema reads")
        elif not (state := OTHER_STATE.match(key)):
            ledger.drop(key, "not a tensor")
        elif not (
            request.optimizer and re.search("opt|muon|adam|schedul|progress|scaler|Precision", state[1])
        ):
            ledger.drop(state[0], "training state, not read")
    if any(key.startswith(f"{LIGHTNINGS_LIVE}.") for key in weights):
        choose_in_lightning(request.optimizer, ledger)
        start = f"{ledger.picked(('state_dict', LIGHTNINGS_LIVE), 'entries')}."
        ledger.remarks.dropped |= {
            key.partition(".")[0]: "not picked" for key in weights if not key.startswith(start)
        }
        weights = {key: tensor for key, tensor in weights.items() if key.startswith(start)}
    ledger.add(with_picked_average(weights, ledger))
    ledger.thorough_checks += dcp.chunks
    return dcp
