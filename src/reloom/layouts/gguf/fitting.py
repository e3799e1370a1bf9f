"""Finds the architecture in which llama.cpp computes a model, and brings the model into its terms."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from reloom.errors import ReloomError, some
from reloom.families.hf_names import LOST_HEAD
from reloom.layouts.gguf.architecture import Architecture
from reloom.layouts.gguf.differences import IGNORED_SETTING
from reloom.layouts.gguf.settings import Keys
from reloom.layouts.gguf.tables import ARCHITECTURES
from reloom.layouts.gguf.tables.rope import rotated_pairs
from reloom.layouts.gguf.tables.shared import MAY_TIE, PREDICTIONS, WINDOW
from reloom.model.config import write_settings
from reloom.model.differences import Differences, describe_losses, differences
from reloom.model.model import Model
from reloom.model.offsets import recentred
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, WORDS, part_of
from reloom.model.structure import Structure
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOAT32

_FLOAT32_KEYS = 1e-6  # the relative error of a number that is computed from keys in float32
_MOST = {"layers": 512, "experts": 512}  # in llama.cpp
_STANDS_STILL = 1e-6  # radians for each token
_GELUS = {"gelu", "gelu_new"}
_ORIGINAL = "original_max_position_embeddings"


def architecture_for(model: Model) -> Architecture:
    """Gives its family's own. A family that has none may still be computed exactly by another's."""
    model.described("gguf")
    model_type = model.family.model_type if model.family else None
    own = [each for each in ARCHITECTURES.values() if model_type in each.families]
    own.sort(key=lambda each: each.families.index(model_type))
    found: list[tuple[Differences, Architecture]] = []
    refusal = ReloomError(
        f"None of llama.cpp's architectures that reloom writes holds this {model_type}."
        + (
            " `reloom edit --text-only --to gguf` tries its language model."
            if model.family and model.family.text
            else ""
        )
    )
    for each in own or ARCHITECTURES.values():
        try:
            found.append((losses_in(nearest(model, each, Remarks()), each), each))
        except ReloomError as error:
            refusal = error if own[:1] == [each] else refusal
    if not found:
        raise refusal
    losses, best = min(found, key=lambda pair: len(pair[0]))
    if losses and not own:
        raise ReloomError(
            f"reloom writes no {model_type} to GGUF. As the nearest, {best.name}:{describe_losses(losses)}"
        )
    return best


def losses_in(structure: Structure, architecture: Architecture) -> Differences:
    """Writes the settings and reads them back. It refuses a model whose tensors would not load."""
    for name, most in _MOST.items():
        if structure[name] > most:
            raise ReloomError(
                f"The model has {structure[name]:,} {name}, and llama.cpp loads at most {most}."
            )
    if structure["decoder_layers"] > structure["layers"]:
        raise ReloomError("llama.cpp loads no T5 whose decoder has more layers than its encoder.")
    back = Keys.of(structure, architecture).structure()
    if all(back.each("window")):
        raise ReloomError("llama.cpp aborts on a model that has no layer of full attention.")
    losses = differences(structure, back, _FLOAT32_KEYS)
    ours, theirs = ({role: slot.shape for role, slot in each.slots.items()} for each in (structure, back))
    if ours != theirs:
        raise ReloomError(f"llama.cpp's {architecture.name} cannot hold this model:{describe_losses(losses)}")
    return losses


def nearest(model: Model, architecture: Architecture, remarks: Remarks) -> Structure:
    """Changes the settings that llama.cpp lacks and that the model's outputs do not depend on, or that are rescaled."""
    structure = model.described("gguf")
    if (scaling := structure["rope_scaling"] or {}).get("rope_type") == "longrope":
        length = model.config.get(_ORIGINAL) or scaling.get(_ORIGINAL) or 4096
        structure = structure.changed(rope_scaling={**scaling, _ORIGINAL: length})
        remarks.note(f"llama.cpp takes LongRoPE's long factors whenever its context, -c, is above {length}.")
    parts = architecture.fixed.get("parts", frozenset())
    changes: dict[str, Any] = {"parts": parts, "labels": 0}
    if "lm_head" in parts - structure.parts:
        changes["tied"] = True
        remarks.note("The model has no LM head. llama.cpp always has one, and takes the embedding for it.")
    if MAY_TIE not in architecture.settings and parts and not architecture.fixed.get("tied"):
        changes["tied"] = False
    if PREDICTIONS not in architecture.settings:
        changes["prediction_layers"] = 0
    has_windows = write_settings(architecture.settings, structure).get(WINDOW)
    if (
        not has_windows
        and min(filter(None, structure.each("window")), default=0) >= structure["max_positions"]
    ):
        changes["window"] = 0
    if structure["router_top_groups"] >= structure["router_groups"] > 1:
        changes |= {"router_groups": 1, "router_top_groups": 1}
    if structure["activation"] in _GELUS and architecture.fixed.get("activation", "gelu_new") in _GELUS:
        changes["activation"] = architecture.fixed.get("activation", "gelu_new")
        if structure["activation"] == "gelu":
            remarks.note(
                "llama.cpp has only the tanh form of GELU, which is within bfloat16's rounding of the exact one."
            )
    if architecture.name == "gpt-oss" and scaling.get("truncate") is False:
        changes["rope_scaling"] = {key: value for key, value in scaling.items() if key != "truncate"}
        remarks.note(
            "llama.cpp rounds the ends of YaRN's ramp to whole pairs. Over 2,048 tokens that is within bfloat16's "
            "rounding, and it grows with the distance."
        )
    rescaling = architecture.rescaling(structure)
    return structure.changed(**changes | (rescaling[0] if rescaling else {}))


def fitted(model: Model, architecture: Architecture, remarks: Remarks) -> Model:
    """Gives the model whose weights are to be stored. What llama.cpp would compute otherwise is a difference."""
    source, structure = model.described("gguf"), nearest(model, architecture, remarks)
    if losses := losses_in(structure, architecture):
        remarks.differ(IGNORED_SETTING, f"In llama.cpp's {architecture.name}:{describe_losses(losses)}")
    _judge_sections(structure, architecture, remarks)
    # Pre-training's heads say nothing about a text's embedding.
    lost = source.parts - structure.parts - {"lm_head", "pooler", "next_sentence"}
    if names := [model.origins[role][0] for role in model.weights if part_of(role) in lost]:
        remarks.differ(LOST_HEAD, f"reloom writes no {some(names)} to GGUF. --drop GLOB lets them go.")
    if OUTPUT in structure.slots and OUTPUT not in model.weights:
        weights, origins = {OUTPUT: model.weights[WORDS]}, {OUTPUT: model.origins[WORDS]}
        model = replace(model, weights={**model.weights, **weights}, origins={**model.origins, **origins})
    model = recentred(model, (), remarks, may_read=False).reduced_to(
        structure, remarks, "llama.cpp does not use it"
    )
    if rescaling := architecture.rescaling(source):
        settings, glob, factor = rescaling
        roles = [role for role in model.weights if fnmatchcase(role, glob)]
        scaled = {role: affine(model.weights[role], role, factor, dtype=FLOAT32) for role in roles}
        remarks.change(f"{glob} multiplied by {factor:.6g}, as llama.cpp has no key for {some(settings)}")
        model = replace(model, weights={**model.weights, **scaled})
    return model


def _judge_sections(structure: Structure, architecture: Architecture, remarks: Remarks) -> None:
    """Where the sections take turns, transformers gives the pairs that are left over to time, and llama.cpp to none."""
    sections = structure["position_sections"]
    if not structure["vision"] or architecture.name == "qwen2vl" or len(sections) != 3:
        return
    pairs = rotated_pairs(structure.settings)
    first = next((pair for pair in range(pairs) if pair >= 3 * sections[pair % 3]), None)
    if first is not None and (speed := structure["rope_theta"] ** (-first / pairs)) > _STANDS_STILL:
        remarks.differ(
            IGNORED_SETTING,
            f"With mrope_section {list(sections)}, llama.cpp does not rotate a pair that turns by {speed:.2g} a token.",
        )
