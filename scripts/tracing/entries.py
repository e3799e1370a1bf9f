"""Makes the catalogue's entry for a config class or a model class. `families/catalogue` reads them."""

import dataclasses
import inspect
import json
from contextlib import suppress
from itertools import combinations

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.pytorch_utils import Conv1D

from tracing import library
from tracing.interpreter import call
from tracing.values import (
    MISSING,
    Array,
    Choice,
    Each,
    Formula,
    Instance,
    Raises,
    TooLong,
    When,
    as_config,
    as_json,
    formula,
    is_unknown,
    now,
    or_else,
    runs,
    settled,
    term,
    under,
)

_OPEN = ["open"]
# The sweep shows that these are followed wrongly, as they rewrite a config or other modules in passing.
_NOT_FOLLOWED = {
    "Zamba2Model",
    "SeamlessM4TTextToUnitForConditionalGeneration",
}
_NOT_FOLLOWED |= {"SeamlessM4Tv2TextToUnitForConditionalGeneration", "FlavaImageCodebook", "Sam3VideoModel"}
_FACTS = ("_tied_weights_keys", "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected")


def _written(value):
    return as_json(term(value))


def _started(root, kind):
    now.start()
    now.config_classes[config := formula(root)] = kind
    return config


def renamings(name):
    """Gives what transformers does to the stored names of a class or a model type as it loads them."""
    found = get_checkpoint_conversion_mapping(name)
    return found and [
        {
            "kind": type(each).__name__,
            "pattern": each.compiled_sources.pattern,
            "targets": each.target_patterns,
            "offset": getattr(each, "offset", 0),
            "operations": [
                [type(step).__name__, _plain(vars(step))] for step in getattr(each, "operations", ())
            ],
        }
        for each in found
    ]


def activations():
    """Gives the name and the shape of each one's tensors, in order, and whether it is trained."""
    states = {name: ACT2FN[name].state_dict(keep_vars=True) for name in ACT2FN}
    return {
        name: [[key, list(each.shape), each.requires_grad] for key, each in state.items()]
        for name, state in states.items()
        if state
    }


def _plain(values):
    found = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError):
            found[name] = json.loads(json.dumps(value, allow_nan=False))
    return found


def config_entry(kind):
    fields = {each.name: each for each in dataclasses.fields(kind)}
    members = {name: inspect.getattr_static(kind, name) for name in dir(kind) if not name.startswith("__")}
    defaults = members | {
        name: each.default_factory() for name, each in fields.items() if callable(each.default_factory)
    }
    raw = _started("raw", kind)
    has_own_start = inspect.unwrap(kind.__init__).__code__.co_filename.endswith(".py")
    start = "__init__" if has_own_start else "__post_init__"
    with suppress(Raises):
        call(getattr(kind, start), [raw], {None: library.Extras("stated" if has_own_start else "extras")})
    derived = {
        name: _written(or_else(as_config(value), lambda name=name: formula("attr", raw, name)))
        for name, value in now.assigned.get(raw, {}).items()
    }
    for name, member in members.items():
        if isinstance(member, property) and member is not inspect.getattr_static(
            PreTrainedConfig, name, None
        ):
            with suppress(Raises):
                derived[name] = _written(call(member.fget, [_started("config", kind)], {}))
    return {
        "type": kind.model_type,
        "fields": sorted(fields),
        "aliases": kind.attribute_map,
        "defaults": _plain(defaults),
        "derived": derived,
        "renamings": renamings(kind.model_type),
    }


def class_entry(kind):
    config = _started("config", kind.config_class)
    try:
        nodes = _nodes(call(kind, [config], {}), ())
    except (Raises, TooLong) as error:
        library.given_up[f"{error!r} in {kind.__name__}"] += 1
        nodes = [_OPEN]
    return {"config": library.config_key(kind.config_class), "nodes": nodes}


def _either(test, yes, no):
    return yes if yes == no else [["when", as_json(test), yes, no]]


def _nodes(value, holders):
    match value := settled(value):
        case Choice():
            with under(When(value.test, True)):
                yes = _nodes(value.yes, holders)
            with under(When(value.test, False)):
                return _either(value.test, yes, _nodes(value.no, holders))
        case Array(is_stored=True):
            return [["tensor", _written(value.shape), *([] if value.is_trained else ["untrained"])]]
        case Instance(chosen=(auto, config)):
            chosen = [["auto", auto, _written(config)]]
            return [["when", ["unknown"], chosen, [_OPEN]]] if value.is_open or value.is_doubtful else chosen
        case Instance() if value.activation is not None:
            return [["activation", as_json(value.activation)]]
        case Instance() if value not in holders:
            return _of_module(value, (*holders, value))
    return [_OPEN] if is_unknown(value) else []


def _is_out_of_order(module):
    """Tells whether torch may list the attributes in another order than that of their first mention."""
    places = {name: number for number, name in enumerate(module.attributes)}

    def exclude(first, second):
        tests = {(step.test, step.holds) for step in first if isinstance(step, When)}
        return any((step.test, not step.holds) in tests for step in second if isinstance(step, When))

    pairs = combinations(module.registered.entries, 2)
    return any(
        places.get(a, len(places)) > places.get(b, len(places)) and not exclude(under_a, under_b)
        for (under_a, a), (under_b, b) in pairs
    )


def _of_module(module, holders):
    def member(name, default=None):
        return library.attribute(module, name, call, default)

    nodes = [_OPEN] if module.is_open else []
    if issubclass(module.kind, Conv1D) or member("is_transposed") is True:
        nodes.append(["transposed"])
    if issubclass(module.kind, nn.LayerNorm):
        nodes.append(["layer_norm"])
    if _is_out_of_order(module):
        nodes.append(["order", _written(module.registered)])
    if issubclass(module.kind, PreTrainedModel):
        name, facts = module.kind.__name__, [_written(member(each)) for each in _FACTS]
        config = _written(as_config(member("config")))
        nodes.append(["model", name, module.kind.base_model_prefix, config, *facts, renamings(name)])
    if module.kind.__name__ in _NOT_FOLLOWED:
        return [*nodes, _OPEN]
    for name, value in module.attributes.items():
        if value is not MISSING and (inner := _nodes(value, holders)):
            nodes.append(["child", name, inner])
    children = _along(module.children.entries, holders)
    nodes += (
        children
        if any(word in str(children) for word in ("'tensor'", "'open'", "'auto'", "'activation'"))
        else []
    )
    return [["when", ["unknown"], nodes, [_OPEN]]] if module.is_doubtful else nodes


def _along(entries, holders):
    nodes = []
    for step, run in runs(entries):
        if step is None:  # A container holds only modules, so a formula there stands for one that was lost.
            for _, (name, child) in run:
                inner = [_OPEN] if isinstance(settled(child), Formula) else _nodes(child, holders)
                nodes.append(["child", as_json(name), inner])
            continue
        with under(step):
            inner = _along(run, holders)
        if isinstance(step, Each):
            nodes.append(["each", step.variable, _written(step.of), inner])
        else:
            nodes += _either(step.test, *((inner, []) if step.holds else ([], inner)))
    return nodes
