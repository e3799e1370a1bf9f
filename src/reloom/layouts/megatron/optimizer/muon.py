"""Megatron's Muon, whose groups record only the momentum. The rest is among the run's args."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain, cycle, islice, repeat
from typing import Any

from reloom.errors import ReloomError, some
from reloom.layouts.megatron.placement.names import schema
from reloom.layouts.optimizers import muon
from reloom.layouts.optimizers.records import number
from reloom.model.config import Config, setting
from reloom.model.model import Model
from reloom.model.optimizers import MUON
from reloom.model.remarks import Remarks
from reloom.model.training import Group, Training

NAMES = ("muon", "dist_muon")

_SCALES = {"spectral": muon.SPECTRAL, "shape_scaling": muon.SHAPE, "unit_rms_norm": muon.RATIO}
_MOST_STEPS = 32
# These are those of NVIDIA's emerging-optimizers 0.3. The first three start again, and the others repeat their last.
_POLYNOMIALS = {
    "quintic": [
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "simple": [muon.JORDANS],
    "aol": [
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.525),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.875, -1.25, 0.375),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.563),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "deepseekv4": [muon.JORDANS] * 8 + [(2.0, -1.5, 0.5)],
}
# Each is a way to make matrices, and the first is the default.
_SPLITS: tuple[dict[str, Any], ...] = (
    {},
    {"muon_split_qkv": False},
    *({"muon_split_qkv_per_head": True}, {"muon_split_mla_qkv": True}),
    {"muon_split_qkv_per_head": True, "muon_split_mla_qkv": True},
    {"muon_tp_mode": "blockwise"},
    {"muon_tp_mode": "blockwise", "muon_split_qkv": False},
)


def _polynomial(name: str, steps: int) -> muon.Coefficients:
    listed = _POLYNOMIALS[name]
    starts_again = name in ("quintic", "simple", "aol")
    return tuple(islice(cycle(listed) if starts_again else chain(listed, repeat(listed[-1])), steps))


def settings_of(record: Mapping[str, Any], args: Config, where: object) -> dict[str, Any]:
    name, steps = (
        setting(args, "muon_coefficient_type", str, "quintic"),
        setting(args, "muon_num_ns_steps", int, 5),
    )
    scale = _SCALES.get(setting(args, "muon_scale_mode", str, ""))
    factor = number(args.get("muon_extra_scale_factor", 1.0), "muon_extra_scale_factor", where)
    if name not in _POLYNOMIALS or not 0 < steps <= _MOST_STEPS or not scale or not factor:
        raise ReloomError(
            f"{where} does not record a muon_coefficient_type and muon_scale_mode that reloom knows."
        )
    return {
        "momentum": number(record.get("momentum", record.get("momentum_beta")), "momentum", where),
        "nesterov": bool(args.get("muon_nesterov", args.get("muon_use_nesterov"))),
        "coefficients": _polynomial(name, steps),
        "scale": scale,
        "factor": factor,
    }


def matrices(model: Model, training: Training, args: Config, tp: int) -> frozenset[str]:
    structure = model.described("megatron")
    shaped = [(b.shape, b.used_roles) for b in schema(structure, is_dist=True).bind(structure, "megatron")]
    # A rank that has only a part of a group of heads cannot split it.
    is_split = args.get("muon_split_qkv", True) and all(
        groups % tp == 0 for groups in structure.each("kv_heads")
    )
    found = set(muon.matrices(shaped, model, training, muon.QKV if is_split else ()))
    by_head = is_split and args.get("muon_split_qkv_per_head")
    for way in muon.heads(training, "Megatron for heads" if by_head else "Megatron"):
        is_taken = by_head if way.startswith("each head") else is_split and args.get("muon_split_mla_qkv")
        found |= {way} if is_taken else set()
    if args.get("muon_tp_mode") == "blockwise" and tp > 1:
        found.add(f"the share of each of {tp} ranks as a matrix")
    return frozenset(found)


def fitted(model: Model, training: Training, tp: int, remarks: Remarks) -> tuple[Training, dict[str, Any]]:
    """Gives Muon the rate of Adam's groups, since Megatron has one, and its args."""
    ways = [matrices(model, training, split, tp) for split in _SPLITS]
    known = {(n, steps): _polynomial(n, steps) for n in _POLYNOMIALS for steps in range(1, _MOST_STEPS + 1)}
    own = muon.Muon(
        name="Megatron's Muon", factors=dict.fromkeys(_SCALES.values(), 0.0), polynomials=list(known.values())
    )
    training = muon.fitted(training, own, ways, remarks)
    rate = next(
        (g.peak_lr for g in training.groups if g.optimizer is not MUON and _has_vector(g, model)), 0.0
    )
    groups = [_at_rate(group, rate) if group.optimizer is MUON else group for group in training.groups]
    settings = next(group.own for group in groups if group.optimizer is MUON and group.members)
    # The plainest name is preferred, since some polynomials begin alike.
    name, steps = next(key for key, each in known.items() if each == settings["coefficients"])
    args = {
        "optimizer": "muon",
        "muon_momentum": settings["momentum"],
        "muon_nesterov": settings["nesterov"],
        "muon_coefficient_type": name,
        "muon_num_ns_steps": steps,
        "muon_scale_mode": next(mode for mode, scale in _SCALES.items() if scale == settings["scale"]),
        "muon_extra_scale_factor": settings["factor"],
    }
    return replace(training, groups=tuple(groups)), args | _SPLITS[ways.index(training.matrices)]


def _has_vector(group: Group, model: Model) -> bool:
    return any(len(model.weights[role].shape) == 1 for role in group.members)


def _at_rate(group: Group, rate: float) -> Group:
    if not rate or not group.peak_lr or rate == group.peak_lr:
        return group
    return replace(muon.with_factor(group, group.own["factor"] * group.peak_lr / rate), peak_lr=rate)


def require_members(model: Model, training: Training, is_embedding: Callable[[str], bool]) -> dict[str, Any]:
    """Megatron decides which weights Muon takes. This gives the arg by which it leaves the routers to Adam."""
    taken = muon.members(training)
    routers = {role for role in training.members if role.endswith("moe.router.weight")}
    spared = routers if routers.isdisjoint(taken) else set()

    def takes(role: str) -> bool:
        is_in_projection = ".mamba" in role and not role.endswith("output.weight")
        return len(model.weights[role].shape) == 2 and not (
            is_embedding(role) or role in spared or is_in_projection
        )

    if odd := [role for role in training.members if takes(role) != (role in taken)]:
        raise ReloomError(
            f"Megatron gives Muon every matrix but the embedding and the head. The run did otherwise with {some(odd)}, "
            "so Megatron would need a state that the run never had."
        )
    return {"moe_router_skip_muon": True} if spared else {}
