"""Reads a GGUF file or its splits, and the projector in the same folder."""

import json
import re
from dataclasses import replace
from typing import Any

from reloom.containers.gguf import Gguf, read_gguf, read_splits
from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.placing import UNUSED, stored_name, take_tensors
from reloom.families.plugins import family_named
from reloom.families.request import Request
from reloom.layouts.gguf import beside
from reloom.layouts.gguf.architecture import HINT
from reloom.layouts.gguf.differences import IGNORED_SETTING
from reloom.layouts.gguf.file_types import counted
from reloom.layouts.gguf.folders import files_at
from reloom.layouts.gguf.settings import ARCHITECTURE, Keys
from reloom.layouts.gguf.tables import rope
from reloom.layouts.gguf.tokenizer.reading import special_ids, tokenizer_files
from reloom.model.blocks.experts import Experts
from reloom.model.differences import describe_losses
from reloom.model.family import Family
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.structure import Structure
from reloom.storage.location import Location

_MOST_DIVISORS = 1 << 14
_FUSED_EXPERTS = re.compile(r"(.*\.ffn_)gate_up(_exps\.weight)")
_TOWER_MLP = re.compile(r"^(v\.blk\.[0-9]+\.ffn_)(up|down)")
_COPIES = ("*.nextn.embed_tokens.weight", "*.nextn.shared_head_head.weight")


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    file, projector = files_at(path)
    content, tower = read_splits(file), read_gguf(projector) if projector else None
    if str(content.keys.get(ARCHITECTURE)) == "clip":
        raise ReloomError(f"{file} is a vision model's projector. Name the folder that also holds the model.")
    model = model_in(content, tower, request, ledger)
    types = [tensor.kind for each in filter(None, (content, tower)) for tensor in each.tensors.values()]
    ledger.remarks.facts |= {"weights": file.name, "types": counted(types)}
    if blocks := [kind for kind in types if not kind.dtype]:
        ledger.remarks.change(
            f"tensors dequantised from {counted(blocks)} to a dtype that holds their values exactly"
        )
    files = {} if request.tokens.has_vocabulary else tokenizer_files(content.keys, ledger.remarks)
    return replace(model, companions=beside.companions(files, content, tower, model))


def model_in(content: Gguf, tower: Gguf | None, request: Request, ledger: Ledger) -> Model:
    for each in filter(None, (content, tower)):
        ledger.add({name: tensor.values(name) for name, tensor in each.tensors.items()})
    keys = Keys({**_settings_in(ledger, content, request), **content.keys}, tower.keys if tower else {})
    keys = keys.having(ledger.tensors)
    structure = keys.structure()
    family = _family_for(structure, keys)
    recorded = family.config(structure) | special_ids(content.keys, keys.architecture.name)
    recorded["architectures"] = [family.nearest_class(structure.parts, {})]
    # The file may differ from a report beside it, which may even be another model's.
    config = replace(request, saved={}).resolve(recorded, ledger.remarks)
    # What no config can express stays in the structure, for a writer to refuse, unless the user states settings.
    if not (losses := family.losses(structure)) or request.given or request.overrides:
        if losses:
            ledger.remarks.differ(
                IGNORED_SETTING, f"In a {family.model_type} config:{describe_losses(losses)}"
            )
        family = family_named(config["model_type"]) or family
        told = {name: structure[name] for name in ("parts", "tied", "prediction_layers")}
        structure = family.structure(config).changed(**told)

    _require_stored_experts(ledger, structure)
    _tidy(ledger, keys, structure)
    tables = keys.bindings(structure)
    for table, bindings in tables:
        table.restore(ledger, bindings, structure)
    model = take_tensors(ledger, [binding for _, bindings in tables for binding in bindings], structure)
    return replace(model, family=family, config=config)


def _settings_in(ledger: Ledger, content: Gguf, request: Request) -> dict[str, Any]:
    """Gives the settings that tensors hold or show, and the scaling that the user states."""
    found: dict[str, Any] = {}
    for name in (name for name in rope.TENSORS if name in ledger):
        if len((tensor := ledger.take(name)).shape) != 1 or tensor.size > _MOST_DIVISORS:
            raise ReloomError(
                f"{name} has the shape {list(tensor.shape)}, and should have one divisor for each pair."
            )
        found[name] = tensor.read().astype("float32")
    if words := content.tensors.get("token_embd.weight"):
        found["vocab_size"] = words.shape[0]
    stated = request.stated("rope_scaling") or request.stated("rope_parameters")
    return found | {HINT + "rope_scaling": json.dumps(stated)}


def _family_for(structure: Structure, keys: Keys) -> Family:
    stated = keys.text.get(HINT + "model_type")
    names = [
        *([stated] if isinstance(stated, str) and stated in FAMILIES else []),
        *keys.architecture.families,
    ]
    return min((FAMILIES[name] for name in names), key=lambda family: _distance(family, structure))


def _distance(family: Family, structure: Structure) -> tuple[bool, int]:
    losses = family.losses(structure)
    return bool(family.text) != bool(structure["vision"]) or "the architecture" in losses, len(losses)


def _require_stored_experts(ledger: Ledger, structure: Structure) -> None:
    """It runs before a role is listed for each expert."""
    wanted = sum(site.block.experts for site in structure.sites() if isinstance(site.block, Experts))
    if wanted > 1000 + sum(tensor.shape[0] for tensor in ledger.tensors.values() if len(tensor.shape) == 3):
        raise ReloomError(f"The keys call for {wanted:,} experts in all, which the file does not hold.")


def _tidy(ledger: Ledger, keys: Keys, structure: Structure) -> None:
    """Other converters store a few tensors that llama.cpp does not read, and name or fuse some otherwise."""
    if (
        (down := ledger.tensors.get("v.blk.0.ffn_down.weight"))
        and keys.tower
        and keys.projector.may_be_swapped
    ):
        other = {"up": "down", "down": "up"}
        if down.shape[-1] == structure["vision_config"]["hidden_size"]:
            ledger.rename(
                {name: _TOWER_MLP.sub(lambda m: m[1] + other[m[2]], name) for name in ledger.tensors}
            )
    for role in structure.unused_roles:
        if name := stored_name(ledger, keys.architecture.schema, role):
            ledger.drop(name, UNUSED)
    for glob in _COPIES:
        ledger.drop_matching(glob, "a prediction layer's copy of the model's own")
    for fused in filter(None, map(_FUSED_EXPERTS.fullmatch, list(ledger.tensors))):
        if len(shape := ledger.tensors[fused[0]].shape) == 3 and shape[1] % 2 == 0:
            gate, up = ledger.tensors[fused[0]].chunk(2, axis=1)
            ledger.replace([fused[0]], {fused.expand(r"\1gate\2"): gate, fused.expand(r"\1up\2"): up})
