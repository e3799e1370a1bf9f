"""Reads the state of optax's AdamW and Muon, and of MaxText's adam_pax. Their settings come from the flags."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reloom.containers.orbax import Tree
from reloom.errors import ReloomError, some
from reloom.families.request import GUESSED_SETTING, Request
from reloom.layouts.maxtext import groups, schedule
from reloom.layouts.maxtext.arrays import roles_in
from reloom.layouts.maxtext.describing import Run
from reloom.layouts.maxtext.flags import known_flags
from reloom.layouts.maxtext.folds import POWERS, Folds
from reloom.layouts.maxtext.names import Parameter
from reloom.layouts.optimizers import muon
from reloom.layouts.optimizers.records import no_state, number
from reloom.model.optimizers import ADAMW, MUON, Optimizer
from reloom.model.remarks import Remarks
from reloom.model.schedule import CONSTANT, Schedule
from reloom.model.training import TRAINING_SETTING, TRAINING_STATE, Training
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import is_count

# The first part is the place of one optimizer in optax's tree of wrappers and chains.
_MOMENT = re.compile(r"(opt_state\.(?:\w+\.){0,12}?)(mu|nu)\.(?:params\.)?(.*?)(?:\.value)?")
_OF_SPIKES = tuple(f"opt_state.{name}" for name in ("losses", "grad_norms", "is_skipped", "count"))
_SET = {"lr": "learning_rate", "eps": "adam_eps", "weight_decay": "adam_weight_decay"}


def read(
    tree: Tree, parameters: Sequence[Parameter], axis: int, run: Run, request: Request, remarks: Remarks
) -> Training:
    where = tree.stores.folder
    leaves = {found.groups(): found[0] for found in map(_MOMENT.fullmatch, tree.leaves) if found}
    if not leaves:
        raise no_state(where, "it has no moments of Adam or Muon")
    owners = {owner: MUON if f"{owner}ns_coeffs" in tree.leaves else ADAMW for owner, _, _ in leaves}
    counts = _counts(tree, set(leaves.values()), remarks)
    step = next((counts.get(f"{owner}count") for owner, each in owners.items() if each is ADAMW), None)
    if not step:
        raise no_state(where, "the optimizer has not taken a step")
    # A schedule keeps its own count, later in the chain.
    iteration = next((n for name, n in counts.items() if re.search(r"\.[1-9]\.count$", name)), step)
    flags, lr, shape = _settings(run, request, iteration, MUON in owners.values(), remarks)
    folds, arrays = Folds(run.structure, run.flags), tree.arrays(leaves.values())
    moments: dict[str, dict[str, Tensor]] = {}
    trained: list[tuple[Parameter, Optimizer]] = []
    for parameter in parameters:
        # A selection bias that an older MaxText took for a parameter has moments, which no gradient reached.
        for owner in (owner for owner in owners if (owner, "mu", parameter.name) in leaves):
            optimizer = owners[owner]
            trained += [(parameter, optimizer)] if parameter.is_trained else []
            for kind, key, beta in zip(optimizer.moments, ("mu", "nu"), ("adam_b1", "adam_b2"), strict=False):
                if (name := leaves.pop((owner, key, parameter.name), None)) is None:
                    raise ReloomError(f"{where} has no {key} for {parameter.name}.", code="damaged")
                # adam_pax is no chain, and stores averages that are already corrected for bias.
                bias = 1.0 if owner.endswith(".0.") else 1 - flags[beta] ** step
                found = roles_in(parameter, arrays[name], run.structure, axis, Remarks())
                moments.setdefault(kind, {}).update(
                    _unfolded(found, kind, bias, folds) if parameter.is_trained else {}
                )
    if strays := [name for (_, _, own), name in leaves.items() if not _was_dropped(own, remarks)]:
        raise ReloomError(f"The optimizer has state for {some(strays, 3)}, which the model lacks.")
    training = Training(
        moments=moments,
        groups=groups.groups_of(trained, flags, lr, folds),
        step=step,
        iteration=iteration,
        samples=_samples(run, counts.get("step", iteration)),
    )
    _judge_update(training, flags, remarks)
    is_by_head = flags["muon_per_head_qkv"]
    if MUON in training.optimizers:
        recorded = is_by_head if "muon_per_head_qkv" in run.stated else None
        is_by_head = muon.is_by_head(training, recorded, request, remarks)
    return replace(training, matrices=groups.matrices(training, is_by_head)).following(shape)


def _was_dropped(name: str, remarks: Remarks) -> bool:
    return any(stored.endswith(f".{name}") for stored in remarks.dropped)


def _unfolded(found: Mapping[str, Tensor], kind: str, bias: float, folds: Folds) -> dict[str, Tensor]:
    biased = {
        role: t if bias == 1 else affine(t, role, scale=bias, dtype=FLOAT32) for role, t in found.items()
    }
    return {role: folds.unfolded(role, tensor, FLOAT32, POWERS[kind]) for role, tensor in biased.items()}


def _counts(tree: Tree, moments: set[str], remarks: Remarks) -> dict[str, int]:
    others = [name for name in tree.leaves if name.startswith(("opt_state.", "step")) and name not in moments]
    if _OF_SPIKES[0] in others:
        remarks.dropped["the history of skip_step_on_spikes"] = f"{TRAINING_STATE} that only MaxText keeps"
        others = [name for name in others if name not in _OF_SPIKES]
    counts = [name for name in others if name == "step" or name.endswith(".count")]
    if unknown := [name for name in others if name not in counts and not name.endswith(".ns_coeffs")]:
        raise ReloomError(f"{tree.stores.folder} keeps {some(unknown, 3)}, which --optimizer does not carry.")
    arrays = tree.arrays(counts)
    return {name: int(number(array.tensor(), "count", array.store)) for name, array in arrays.items()}


def _settings(
    run: Run, request: Request, iteration: int, has_muon: bool, remarks: Remarks
) -> tuple[dict[str, Any], float, Schedule | None]:
    """Gives the flags, the rate of the next step, and the schedule. `--set optimizer.lr` is that rate."""
    given = {flag: request.of_optimizer[key] for key, flag in _SET.items() if key in request.of_optimizer}
    if (betas := request.of_optimizer.get("betas")) is not None:
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise ReloomError("--set optimizer.betas takes two numbers, as in [0.9,0.95].", code="usage")
        given |= dict(zip(("adam_b1", "adam_b2"), betas, strict=True))
    given = known_flags(given, "--set optimizer")
    flags, stated = {**run.flags, **given}, run.stated | given.keys()
    remedies = {flag: f"optimizer.{key}" for key, flag in _SET.items()}
    remedies |= dict.fromkeys(("adam_b1", "adam_b2"), "optimizer.betas")
    remedies |= {flag: flag for flag in ("muon_beta", "muon_weight_decay", "muon_consistent_rms") if has_muon}
    for flag in remedies:
        number(flags[flag], flag, "The run")
    if lacking := dict.fromkeys(key for flag, key in remedies.items() if flag not in stated):
        remarks.differ(
            GUESSED_SETTING,
            "The save lacks the optimizer's settings, and the run has no log of its flags. Assuming MaxText's "
            f"defaults; {' '.join(f'--set {key}=VALUE' for key in lacking)} settles it.",
        )
    if "learning_rate" in given or not stated & {"steps", "learning_rate_schedule_steps"}:
        remarks.note("The schedule's shape is not known, so the learning rate is taken to stay as it is.")
        return flags, flags["learning_rate"], Schedule(style=CONSTANT)
    if "lr" in run.own:
        lr = number(run.own["lr"], "lr", "The save")
        return flags, lr, schedule.schedule_of(flags) if run.own.get("has_schedule") else None
    return flags, schedule.rate_at(flags, iteration), schedule.schedule_of(flags)


def _samples(run: Run, steps: int) -> int | None:
    if is_count(recorded := run.own.get("samples")):
        return recorded
    batch = 0 if run.flags["enable_rampup_batch_size"] else run.flags["global_batch_size_to_train_on"]
    return steps * batch if batch > 0 else None


def _judge_update(training: Training, flags: Mapping[str, Any], remarks: Remarks) -> None:
    if flags["adam_eps_root"]:
        remarks.differ(
            TRAINING_SETTING, f"The run has adam_eps_root={flags['adam_eps_root']:g}, which is not carried."
        )
    if MUON in training.optimizers:
        remarks.differ(groups.OPTAX_MUON, groups.OPTAX_MUON_TEXT)
        if not flags["muon_type"].startswith("optax"):
            remarks.differ(
                muon.MUON_UPDATE,
                f"reloom does not know which matrices muon_type={flags['muon_type']:.40} takes as one.",
            )
