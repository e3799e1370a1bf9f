"""What attributes, builtins, torch and transformers' own machinery do with the values of `values.py`."""

import collections.abc
import copy
import dataclasses
import inspect
import itertools
import math
import numbers
from collections import Counter, OrderedDict
from contextlib import suppress
from functools import partial

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, activations, configuration_utils
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.auto_factory import _BaseAutoModelClass
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tracing import layers
from tracing.values import (
    MISSING,
    Array,
    Choice,
    Formula,
    Instance,
    Items,
    Raises,
    as_config,
    branch,
    concrete,
    for_each,
    formula,
    is_unknown,
    items,
    listed,
    now,
    or_else,
    put,
    settled,
    spread,
    term,
    unknown,
)

given_up = Counter()  # the statements that could not be followed
config_classes, auto_classes = {}, {}  # those that were met, by name

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ParameterList, nn.ModuleDict, nn.ParameterDict)
_MACHINERY = (nn.Module, PreTrainedModel, PreTrainedConfig)
_PURE_METHODS = [
    "get",
    "lower",
    "upper",
    "split",
    "count",
    "index",
    "startswith",
    "endswith",
    "items",
    "keys",
    "values",
    "replace",
    "strip",
]
_SAME_SHAPE = {
    "float",
    "to",
    "clone",
    "contiguous",
    "detach",
    "log",
    "exp",
    "long",
    "half",
    "type",
    "abs",
    "sqrt",
}
_SAME_SHAPE |= {
    "uniform_",
    "normal_",
    "fill_",
    "zero_",
    "zeros_like",
    "ones_like",
    "empty_like",
    "clamp",
    "expm1",
}
_SIZED = (torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand)
_FORMULAS = {
    each: each.__name__ for each in (int, float, bool, str, len, min, max, sum, abs, round, any, all)
}
_FORMULAS |= {each: each.__name__ for each in (range, zip, enumerate, sorted, reversed)}
_FORMULAS |= {
    each: each.__name__ for each in (math.ceil, math.floor, math.sqrt, math.prod, math.log2, math.log)
}
_FORMULAS[set] = "unique"
_KINDS = {int: "int", float: "float", bool: "bool", str: "str", dict: "dict", type(None): "NoneType"}
_KINDS |= dict.fromkeys((list, tuple, collections.abc.Iterable, collections.abc.Sequence), "list")
_KINDS |= {collections.abc.Mapping: "dict", numbers.Integral: "int"}
_MAKE_NO_TENSOR = (
    "reset_",
    "init_weights",
    "requires_backends",
    "validate",
    "verify",
    "compute_default_rope",
)
_MAKE_NO_TENSOR += ("init_transformers_backbone", "set_output_features", "maybe_install_capturing_hooks")
_NONE = object()


@dataclasses.dataclass
class Bound:
    function: object
    owner: object


@dataclasses.dataclass
class Super:
    after: type
    owner: object


@dataclasses.dataclass
class Spread:
    """It stands for all the arguments of a call, where their number is open."""

    values: Items


@dataclasses.dataclass
class Native:
    run: object


class Extras:
    """The keys of a config.json that are no field of its class, as `__post_init__` gets them."""

    def __init__(self, source="extras"):
        self.given, self.added, self.popped = formula(source), {}, set()

    def get(self, key, default=None):
        stated = partial(branch, formula("in", key, self.given), partial(formula, "item", self.given, key))
        return or_else(self.added.get(key, MISSING), lambda: stated(lambda: default))

    def pop(self, key, default=None):
        self.popped.add(key)
        return self.get(key, default)

    def setdefault(self, key, default=None):
        put(self.added, key, value := self.get(key, default))
        return value

    def as_term(self):
        return formula("or_", self.given, self.added) if self.added else self.given


def key_of(kind):
    return f"{kind.__module__.split('.')[-2]}.{kind.__name__}"


def config_key(kind):
    config_classes[key_of(kind)] = kind
    return key_of(kind)


def _usual_name(config, name):
    return now.config_classes[config].attribute_map.get(name, name) if config in now.config_classes else name


def _of_class(owner, kinds, name, call):
    found = next((vars(kind)[name] for kind in kinds if name in vars(kind)), MISSING)
    if isinstance(found, property):
        return call(found.fget, [owner], {})
    if isinstance(found, classmethod | staticmethod):
        kind = owner.kind if isinstance(owner, Instance) else kinds[0]
        return Bound(found.__func__, kind) if isinstance(found, classmethod) else found.__func__
    if inspect.isfunction(found):
        return Bound(found, owner)
    return items(found) if type(found) is list else dict(found) if type(found) is dict else found


def attribute(value, name, call, default=_NONE):
    def absent():
        return unknown() if default is _NONE else default

    def of(owner):
        match owner:
            case Instance(chosen=(_, config)):
                return config if name == "config" else unknown()
            case Instance() if name == "__class__":
                return owner.kind
            case Instance():
                own = owner.attributes.get(name, MISSING)
                return or_else(
                    or_else(own, partial(_of_class, owner, owner.kind.__mro__, name, call)), absent
                )
            case Super():
                inner = owner.owner
                kind = inner.kind if isinstance(inner, Instance) else now.config_classes.get(inner, inner)
                later = kind.__mro__[kind.__mro__.index(owner.after) + 1 :]
                return or_else(_of_class(inner, later, name, call), absent)
            case Formula():
                assigned = now.assigned.get(owner, {}).get(_usual_name(owner, name), MISSING)
                return or_else(assigned, partial(_of_config, owner, name, call, default))
            case Array():
                return _of_array(owner, name)
            case Items() | dict() | Extras():
                return Native(partial(_collection_method, owner, name))
            case _ if owner is MISSING or (owner is None and default is _NONE):
                raise Raises
        return getattr(owner, name) if default is _NONE else getattr(owner, name, default)

    return spread(of, value)


def _of_config(config, name, call, default):
    kind = now.config_classes.get(config)
    found = inspect.getattr_static(kind, name, None) if kind else None
    if name == "__class__":
        return kind or unknown()
    if name in (
        "_attn_implementation",
        "_experts_implementation",
    ):  # They choose kernels, and change no tensor.
        return "eager"
    if name == "per_layer_config":
        return formula("layers", as_config(config))
    if name == "get_text_config":
        return Native(lambda *_, **__: formula("text_config", as_config(config)))
    if name == "copy":
        return Native(lambda: config)
    if name in _PURE_METHODS:
        return Native(partial(formula, "call", name, config))
    is_being_made = config.operation == "raw" and (
        isinstance(found, property) or name.startswith("sub_configs")
    )
    if name != "num_labels" and (
        is_being_made or inspect.isfunction(found) or isinstance(found, staticmethod)
    ):
        return _of_class(config, kind.__mro__, name, call)
    value = formula("attr", config, name)
    if default is _NONE or is_unknown(value):
        return value
    if isinstance(default, Instance | Array | type):
        return branch(formula("has", config, name), lambda: value, lambda: default)
    return formula("attr", config, name, default)


def _of_array(array, name):
    if name in ("shape", "data"):
        return array.shape if name == "shape" else Array(array.shape)
    if name == "tolist":
        return Native(lambda: term(listed(array)))
    if name in ("dtype", "device", "item", "size", "numel"):
        return unknown()
    return Native(lambda *_, **__: Array(array.shape if name in _SAME_SHAPE else unknown()))


def _collection_method(owner, name, *arguments, **keywords):
    match owner, name:
        case Extras(), "get" | "pop" | "setdefault":
            return getattr(owner, name)(*arguments)
        case Items(), "append":
            return owner.append(*arguments)
        case Items(), "extend":
            return for_each(arguments[0], owner.append)
        case Items(), "copy":
            return Items(list(owner.entries))
        case dict(), "get" | "pop" if isinstance(arguments[0], str | int):
            value = (owner.get if name == "get" else owner.pop)(arguments[0], MISSING)
            return or_else(value, lambda: (*arguments, None)[1])
        case dict(), "get":
            return _looked_up(owner, arguments[0], (*arguments, None)[1])
        case dict(), "update":
            for key, value in dict(*arguments, **keywords).items():
                put(owner, key, value)
            return None
        case dict(), "setdefault":
            return owner.setdefault(*arguments)
        case dict(), "copy":
            return dict(owner)
        case dict(), "items" | "keys" | "values":
            parts = {"items": lambda key: (key, owner[key]), "keys": lambda key: key, "values": owner.get}
            return Items([(path, parts[name](key)) for path, key in listed(owner).entries])
        case _, _ if name in _PURE_METHODS:
            return formula("call", name, owner, *arguments)
    if isinstance(owner, Items):  # Neither its length nor its order is known any longer.
        owner.entries[:] = listed(unknown()).entries
        return unknown()
    raise NotImplementedError(name)


def set_attribute(value, name, new, call):
    def on(owner):
        if isinstance(owner, Instance):
            owner.is_open |= bool(owner.chosen) and not name.endswith("config")
            _register(owner, name, new)
        elif isinstance(owner, Formula) and not is_unknown(owner):
            found = inspect.getattr_static(now.config_classes.get(owner), name, None)
            if isinstance(found, property) and found.fset and not hasattr(PreTrainedConfig, name):
                call(found.fset, [owner, new], {})
            else:
                put(now.assigned.setdefault(owner, {}), _usual_name(owner, name), new)

    spread(on, value)


def _register(owner, name, value):
    if holds_module(value) and not holds_module(settled(owner.attributes.get(name))):
        owner.registered.append(name)
    put(owner.attributes, name, value, owner.born)


def add_child(owner, name, value):
    if isinstance(name := settled(name), str):
        _register(owner, name, value)
    else:
        owner.children.append((term(name), value))
        if name is not None and not issubclass(owner.kind, _CONTAINERS):
            owner.registered.append(term(name))


def contains(container, value):
    if isinstance(container, Extras):
        return spread(lambda each: each is not MISSING, container.get(value, MISSING))
    if isinstance(container, dict) and isinstance(value, str | int):
        return spread(lambda each: each is not MISSING, dict.get(container, value, MISSING))
    try:
        return concrete(value) in concrete(container)
    except LookupError:
        return formula("in", value, list(container) if isinstance(container, dict) else container)


def as_mapping(pairs):
    if pairs.is_fixed and all(
        type(pair) is tuple and isinstance(pair[0], str | int) for _, pair in pairs.entries
    ):
        return dict(pair for _, pair in pairs.entries)
    return pairs if any(holds_module(pair) for _, pair in pairs.entries) else formula("dict", pairs)


def holds_module(value):
    parts = (value.yes, value.no) if isinstance(value, Choice) else value if type(value) is tuple else ()
    return isinstance(value, Instance | Array) or any(map(holds_module, parts))


def _activation(name):
    return Instance(nn.Module, activation=term(name))


def _looked_up(mapping, key, default=MISSING):
    def among(keys):
        if not keys:
            return default
        return branch(formula("eq", key, keys[0]), lambda: mapping[keys[0]], lambda: among(keys[1:]))

    with suppress(LookupError):
        if not any(callable(each) for each in concrete(dict(mapping)).values()):
            if default is MISSING:
                return formula("item", dict(mapping), key)
            return formula("call", "get", dict(mapping), key, default)
    return among(list(mapping))


def subscript(value, key, call):
    def of(owner):
        if owner is activations.ACT2FN:
            return _activation(key)
        if owner is activations.ACT2CLS:
            return Native(lambda *_, **__: _activation(key))
        if owner is ROPE_INIT_FUNCTIONS:
            return unknown()
        if owner is CONFIG_MAPPING:
            return Native(partial(_new_config, key))
        if owner is MISSING or owner is None:
            raise Raises
        if isinstance(owner, Extras):
            return owner.get(key, MISSING)
        if isinstance(owner, Array):
            return Array(unknown())
        if isinstance(owner, dict) and isinstance(key, tuple):
            return _looked_up(owner, key)
        if isinstance(owner, dict):
            return spread(
                lambda k: _looked_up(owner, k) if isinstance(k, Formula) else owner.get(k, MISSING), key
            )
        if isinstance(owner, Instance):
            return owner.attributes[key] if isinstance(key, str) else of(listed(owner))
        is_fixed = owner.is_fixed if isinstance(owner, Items) else isinstance(owner, tuple | list | str)
        entries = [entry for _, entry in owner.entries] if isinstance(owner, Items) else owner
        parts = (key.start, key.stop, key.step) if isinstance(key, slice) else (key,)
        if is_fixed and all(isinstance(part, int | None) for part in parts):
            return items(entries[key]) if isinstance(owner, Items) and len(parts) > 1 else entries[key]
        return formula("slice" if len(parts) > 1 else "item", owner, *parts)

    return spread(of, value)


def _new_config(kind, **keywords):
    stated = keywords.pop("**", {})
    return formula("new", kind, formula("or_", stated, keywords) if keywords else stated)


def _copied(value, *_):
    if not isinstance(value, Formula):
        return Items(list(value.entries)) if isinstance(value, Items) else copy.copy(value)
    twin = formula("copy", as_config(value), next(now.numbers))
    if value in now.config_classes:
        now.config_classes[twin] = now.config_classes[value]
    return twin


def _kind_of(config):
    return "Settings" if config is PreTrainedConfig else key_of(config)


def _is_instance(value, kinds):
    kinds = concrete(kinds)
    kinds = getattr(kinds, "__args__", kinds if isinstance(kinds, tuple | list) else (kinds,))

    def test(each):
        if isinstance(each, Formula):
            names = [
                _KINDS.get(kind) or (issubclass(kind, PreTrainedConfig) and _kind_of(kind)) for kind in kinds
            ]
            return formula("isinstance", each, sorted(set(filter(None, names))))
        own = each.kind if isinstance(each, Instance) else {Items: list, Array: torch.Tensor}.get(type(each))
        return issubclass(own or type(each), tuple(kinds))

    return spread(test, value)


def _has_attribute(call, value, name):
    def test(owner):
        if isinstance(owner, Formula):
            assigned = now.assigned.get(owner, {}).get(name, MISSING)
            return spread(lambda each: each is not MISSING or formula("has", owner, name), assigned)
        if isinstance(owner, Instance) and owner.chosen:
            return unknown()
        return spread(lambda each: each is not MISSING, attribute(owner, name, call, MISSING))

    return spread(test, value)


def _stored(value=None, *_, persistent=True, is_trained=False, **__):
    def made(each):
        shape = each.shape if isinstance(each, Array) else unknown()
        return None if each is None else Array(shape, True, is_trained)

    return branch(persistent, lambda: spread(made, value), lambda: Array(unknown()))


def _weight_norm(module, name="weight", dim=0):
    def on(owner):
        parts = {"original0": Array(unknown(), True), "original1": settled(owner.attributes[name])}
        inner = Instance(nn.Module, {name: Instance(nn.Module, parts)})
        put(owner.attributes, "parametrizations", inner, owner.born)
        put(owner.attributes, name, Array(unknown()), owner.born)
        return owner

    return spread(on, module)


def _container_method(name, owner, *arguments, **keywords):
    def append(child):
        owner.children.append((None, child))

    def add_pairs(pairs):
        for_each(pairs.items() if isinstance(pairs, dict) else pairs, lambda pair: add_child(owner, *pair))

    given = [*arguments, *keywords.values()]
    if name == "append":
        append(*given)
    elif name not in ("__init__", "extend", "update"):
        raise NotImplementedError(name)
    elif given and isinstance(settled(given[0]), Formula):
        owner.is_open = True
    elif given and isinstance(given[0], Spread):
        for_each(given[0].values, append)
    elif given and (isinstance(given[0], dict) or issubclass(owner.kind, nn.ModuleDict | nn.ParameterDict)):
        spread(add_pairs, given[0])
    elif given and given[0] is not None:
        for_each(given if name == "__init__" and issubclass(owner.kind, nn.Sequential) else given[0], append)
    return owner


def _finish_config(config, call, extras):
    """Does what `PreTrainedConfig.__post_init__` does to the attributes that decide tensors."""
    kind, assigned = now.config_classes[config], now.assigned.setdefault(config, {})
    for name, spec in (kind.sub_configs_defaults or {}).items():
        is_fixed = issubclass(spec.config_class, PreTrainedConfig) and name != "backbone_config"
        usual = config_key(spec.config_class) if is_fixed else spec.model_type
        absent = None if spec.optional else formula("new", usual, spec.init_kwargs)
        absent = unknown() if name == "backbone_config" else absent  # Older keys may name one of timm.
        stated = attribute(config, name, call, None)
        put(assigned, name, formula("section", as_config(stated), usual, is_fixed, absent))
    if isinstance(extras, Extras):
        fields = {each.name for each in dataclasses.fields(kind)}
        keys = [key for key in (*assigned, *kind.attribute_map) if _usual_name(config, key) in assigned]
        for key in dict.fromkeys(
            [*extras.added, *(key for key in keys if key not in fields | extras.popped)]
        ):
            name = _usual_name(config, key)
            put(assigned, name, extras.get(key, assigned.get(name, MISSING)))
    former = configuration_utils._LEGACY_LAYER_TYPE_REMAP
    if hasattr(kind, "layer_types") or "layer_types" in assigned or "layer_types" in kind.attribute_map:
        name = _usual_name(config, "layer_types")
        put(assigned, name, formula("respelt", attribute(config, name, call, None), former))
    assigned["rope_parameters"] = unknown()


def _machinery(kind, name, call, owner, *arguments, **keywords):
    """Stands for the methods of the base classes, of which few make a tensor."""
    if kind in _CONTAINERS:
        return _container_method(name, owner, *arguments, **keywords)
    match name:
        case "__init__" | "__post_init__" if kind is PreTrainedConfig:
            _finish_config(owner, call, keywords.get("**"))
        case "__init__" if kind is PreTrainedModel:
            put(owner.attributes, "config", arguments[0] if arguments else keywords["config"], owner.born)
        case "_from_config":
            keywords = {k: v for k, v in keywords.items() if "dtype" not in k and "implementation" not in k}
            return call(owner, arguments, keywords)
        case "register_buffer":
            key, value, *rest = (
                *arguments,
                *(keywords[each] for each in ("name", "tensor") if each in keywords),
            )
            add_child(
                owner, key, _stored(value, persistent=rest[0] if rest else keywords.get("persistent", True))
            )
        case "register_parameter" | "add_module" | "register_module":
            add_child(owner, *arguments, *keywords.values())
        case "to" | "eval" | "float" | "train" | "requires_grad_":
            return owner
    return unknown()


def _instance(kind, arguments, keywords, call):
    made = Instance(kind, is_open=issubclass(kind, nn.RNNBase))
    if not made.is_open:
        call(_of_class(made, kind.__mro__, "__init__", call), arguments, keywords)
    return made


def _chosen(auto, config, **_):
    auto_classes[auto.__name__] = auto
    return Instance(nn.Module, chosen=(auto.__name__, as_config(config)))


def _array(function, arguments, keywords):
    first = arguments[0] if arguments else keywords.get("size")
    if function in (*_SIZED, torch.Tensor, torch.FloatTensor) and len(arguments) > 1:
        return Array(tuple(arguments))
    if function in _SIZED or function is torch.full:
        first = first.values if isinstance(first, Spread) else first
        return Array(branch(_is_instance(first, (list, tuple)), lambda: first, lambda: (first,)))
    if function is torch.tensor and isinstance(first, int | float):
        return Array(())
    if function is torch.linspace:
        return Array((arguments[2] if len(arguments) > 2 else keywords["steps"],))
    if function is torch.arange and len(arguments) < 3:
        return Array((formula("sub", arguments[1], first) if arguments[1:] else first,))
    is_alike = isinstance(first, Array) and function.__name__ in _SAME_SHAPE
    return Array(first.shape if is_alike else unknown())


def _builtin(function, arguments, keywords):
    if function is len and isinstance(arguments[0], Instance | Items | tuple):
        found = listed(arguments[0])
        return len(found.entries) if found.is_fixed else formula("len", found)
    if function in (zip, enumerate, reversed):
        lists = [listed(each) for each in (arguments if function is zip else arguments[:1])]
        rest = [] if function is zip else [*arguments[1:], *keywords.values()]
        if all(each.is_fixed for each in lists) and all(isinstance(each, int) for each in rest):
            return items(function(*([value for _, value in each.entries] for each in lists), *rest))
        arguments = [listed(each) if isinstance(each, Instance | Array) else each for each in arguments]
        return formula(function.__name__, *arguments, *(keywords.values() if function is enumerate else ()))
    with suppress(LookupError):
        return function(*concrete(arguments), **concrete(keywords))
    return unknown() if keywords else formula(_FORMULAS[function], *arguments)


def _natives(call):
    def get(value, name, default=_NONE):
        if isinstance(name, str):
            return attribute(value, name, call, default)
        return formula("attr", as_config(value), name, *([] if default is _NONE else [default]))

    def assign(owner, name, value):
        if isinstance(owner, Instance):
            return add_child(owner, name, value)
        return set_attribute(owner, concrete(name), value, call)

    def sequence(value=()):
        return spread(
            lambda each: formula("tuple", each) if isinstance(each, Formula) else listed(each), value
        )

    def mapping(pairs=(), **more):
        pairs = pairs if isinstance(pairs, dict | Formula) else as_mapping(listed(pairs))
        return pairs | more if isinstance(pairs, dict) else formula("or_", pairs, more) if more else pairs

    return {
        getattr: get,
        setattr: assign,
        delattr: lambda owner, name: assign(owner, name, MISSING),
        hasattr: partial(_has_attribute, call),
        isinstance: _is_instance,
        list: sequence,
        tuple: sequence,
        dict: mapping,
        OrderedDict: mapping,
        itertools.repeat: lambda value, times: (value,) * times,
        copy.copy: partial(spread, _copied),
        copy.deepcopy: partial(spread, _copied),
        nn.Parameter: lambda data=None, requires_grad=True: _stored(
            data, is_trained=requires_grad is not False
        ),
        nn.Buffer: _stored,
        nn.utils.parametrizations.weight_norm: _weight_norm,
        activations.get_activation: _activation,
        **layers.CONSTRUCTORS,
    }


_NATIVES = {}
_OWNERS = {
    getattr(each, "__func__", each): kind for kind in (*_MACHINERY, *_CONTAINERS) for each in vars(kind).values()
    if inspect.isfunction(each) or isinstance(each, classmethod)
}  # fmt: skip


def call(function, arguments, keywords, call):
    """Gives NotImplemented for a function whose own code is to be followed."""
    if not _NATIVES:
        _NATIVES.update(_natives(call))
    named = {"**" if key is None else key: value for key, value in keywords.items()}
    if isinstance(function, Native):
        return function.run(*arguments, **named)
    if isinstance(function, Formula | Instance | Array):
        return unknown()
    if inspect.ismethod(function) and isinstance(owner := function.__self__, type):
        if issubclass(owner, _BaseAutoModelClass):
            return _chosen(owner, *arguments, **named)
        if owner is AutoConfig:
            return _new_config(*arguments, **named) if arguments else unknown()
        return call(function.__func__, [owner, *arguments], keywords)
    if function in _NATIVES:
        return _NATIVES[function](*arguments, **named)
    if function in _FORMULAS:
        return _builtin(function, arguments, keywords)
    if function in _OWNERS:
        return _machinery(_OWNERS[function], function.__name__, call, *arguments, **named)
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    if isinstance(function, type) and issubclass(function, PreTrainedConfig):
        return _new_config(config_key(function), **named)
    if isinstance(function, type) and issubclass(function, nn.Module):
        return _instance(function, arguments, keywords, call)
    if name == "new_init":  # A decorator that offers other kernels has wrapped the constructor.
        return call(inspect.getclosurevars(function).nonlocals["orig_init"], arguments, keywords)
    if name == "__init__" and not module.startswith(("transformers", "torch.nn", "builtins")) and module:
        raise NotImplementedError(f"a constructor of {module}")
    if name.lstrip("_").startswith(_MAKE_NO_TENSOR) or "logging" in module:
        return unknown()
    if inspect.isfunction(inspect.unwrap(function)) and module.startswith(
        ("transformers", "torch.nn.modules")
    ):
        if not name.startswith("is_") or not module.startswith("transformers.utils"):
            return NotImplemented
        return False  # An optional package changes no tensor.
    if module.startswith("torch"):
        return _array(function, arguments, keywords)
    if module in ("builtins", "math", "itertools", "") and function is not print:
        with suppress(LookupError):
            return function(*concrete(arguments), **concrete(keywords))
    return unknown()
