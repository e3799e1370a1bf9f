"""Whether several models can be merged: the same tensors, the same settings and the same tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

from reloom.errors import ReloomError, some
from reloom.families.setting_differences import setting_differences
from reloom.model.model import Model
from reloom.model.remarks import Difference, Remarks
from reloom.model.tokens import GENERATION_CONFIG, listed, mapping, parsed
from reloom.tensor.checks import same_bits

SOURCE_SETTINGS = Difference(
    "source-settings",
    "The sources of a merge, or a fine-tune and its base, differ in a setting that changes the arithmetic.",
    "Give all of them one value with `--set`. If you accept it, the message says whose value holds.",
)
SOURCE_TOKENS = Difference(
    "source-tokens",
    "The sources of a merge differ in their tokens, their end tokens or their chat template.",
    "Bring each to one tokenizer with `reloom edit --tokenizer`. If you accept it, the message says whose holds.",
)


def require_same_tensors(model: Model, lead: Model, labels: Sequence[str]) -> None:
    for (one, label), (other, _) in (((model, labels[0]), (lead, "")), ((lead, labels[1]), (model, ""))):
        if own := [name for name in one.weights if name not in other.weights]:
            raise _misfit(model, lead, labels, f"only {label} has {some(own, 3)}")
    for name, tensor in model.weights.items():
        if tensor.shape != (wanted := lead.weights[name].shape):
            raise _misfit(model, lead, labels, f"{name} is {list(tensor.shape)} against {list(wanted)}")


def _misfit(model: Model, lead: Model, labels: Sequence[str], how: str) -> ReloomError:
    settings = "".join(f"\n{line}" for line in _settings(model, lead))
    return ReloomError(f"{labels[0]} does not fit {labels[1]}: {how}.{settings}")


def judge_settings(model: Model, lead: Model, labels: Sequence[str], holding: str, remarks: Remarks) -> None:
    if found := list(_settings(model, lead)):
        text = f"{labels[0]} differs from {labels[1]}, and the settings of {holding} would hold."
        remarks.differ(SOURCE_SETTINGS, " ".join([text, *found]))


def _settings(model: Model, lead: Model) -> Iterator[str]:
    for each in setting_differences(model, lead):
        # Classifiers whose labels lie in another order have rows that mean other things.
        if each.arithmetic or (each.name == "id2label" and _is_named(each.a) and _is_named(each.b)):
            yield f"{each.name} is {each.a!r:.80} against {each.b!r:.80}."
    # sentence-transformers keeps its pooling, and its dense layers' weights, in folders that only travel.
    for name in sorted(model.companions.keys() & lead.companions.keys()):
        pair = model.companions[name], lead.companions[name]
        is_of_a_module = "/" in name and name.endswith(("/config.json", ".safetensors", ".bin"))
        if is_of_a_module and not same_bits(*pair) and (parsed(pair[0]) or 0) != parsed(pair[1]):
            yield f"{name} differs."


def _is_named(labels: object) -> bool:
    return any(not str(label).startswith("LABEL_") for label in mapping(labels).values())


def judge_tokens(model: Model, lead: Model, labels: Sequence[str], is_base: bool, remarks: Remarks) -> None:
    """A fine-tune may well end its texts or frame its chats otherwise than its base."""
    ours, theirs = model.tokens.texts, lead.tokens.texts
    # A row that only one side has a name for is the other's padding, where both are fine-tunes of one base.
    ids = ours.keys() & theirs.keys() if is_base else ours.keys() | theirs.keys()
    odd = sorted(n for n in ids if ours.get(n) != theirs.get(n)) if ours and theirs else []
    found = [f"The token {n:,} is {ours.get(n)!r:.60} against {theirs.get(n)!r:.60}." for n in odd[:1]]
    found += [f"{len(odd) - 1:,} more tokens differ."] if len(odd) > 1 else []
    if not is_base:
        ends = [_ends(each) for each in (model, lead)]
        if all(ends) and not (ends[0] <= ends[1] or ends[1] <= ends[0]):
            found.append(f"eos_token_id is {sorted(ends[0])} against {sorted(ends[1])}.")
        templates = [each.tokens.chat_template for each in (model, lead)]
        if templates[0] and templates[0] != templates[1]:
            found.append("It has another chat template.")
    if found:
        text = f"{labels[0]} differs from {labels[1]}, whose tokenizer would hold."
        remarks.differ(SOURCE_TOKENS, " ".join([text, *found]))


def _ends(model: Model) -> set[Any]:
    stated = (model.config, model.tokens.content(GENERATION_CONFIG))
    return {n for config in stated for n in listed(config.get("eos_token_id")) if type(n) is int}
