"""YAML as plain data of a bounded size, however its aliases and merge keys multiply."""

from typing import Any

import yaml

from reloom.errors import ReloomError
from reloom.storage.location import MAX_NESTING, Location

MAX_YAML_BYTES = 1_000_000
MAX_YAML_VALUES = 200_000  # with each alias counted as what it stands for
_MAX_DIGITS = 100

_CORE = "tag:yaml.org,2002:"
_PLAIN = {_CORE + name for name in ("null", "bool", "int", "float", "str", "seq", "map", "merge")}
_READ_AS = {
    _CORE + "python/tuple": _CORE + "seq",
    _CORE + "timestamp": _CORE + "str",
    _CORE + "value": _CORE + "str",  # a bare `=`
}


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # At once: the scanner spends time on every open bracket at every token.
        if self.flow_level > MAX_NESTING:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)


def load(file: Location) -> Any:
    try:
        loader = _Loader(file.read_all(MAX_YAML_BYTES))
        root = loader.get_single_node()
        return root and loader.construct_document(_made_plain(root, file))
    except RecursionError:
        raise ReloomError(f"{file} is nested over {MAX_NESTING} deep.") from None
    # PyYAML lets the last four out for a scalar that does not fit its tag, such as `!!bool maybe`.
    except (yaml.YAMLError, ValueError, LookupError, ArithmeticError, TypeError) as error:
        raise ReloomError(f"{file} is not valid YAML: {error!s:.500}") from None


def _made_plain(root: yaml.Node, file: Location) -> yaml.Node:
    level, count = [root], 0
    for _ in range(MAX_NESTING + 1):
        below: list[yaml.Node] = []
        for node in level:
            children = _children(node, file)
            if (count := count + len(children)) > MAX_YAML_VALUES:
                raise ReloomError(
                    f"{file} is past the limit of {MAX_YAML_VALUES:,} values, aliases included.", code="limit"
                )
            below += children
        level = below
    if level:
        raise ReloomError(f"{file} is nested over {MAX_NESTING} deep, or contains itself.")
    return root


def _children(node: yaml.Node, file: Location) -> list[yaml.Node]:
    """Gives those of a node that is kept. Any other is emptied, so that no merge key can reach into it."""
    node.tag = _READ_AS.get(node.tag, node.tag)
    if node.tag not in _PLAIN:
        node.__class__, node.tag, node.value = yaml.ScalarNode, _CORE + "null", f"at {node.start_mark.index}"
    if isinstance(node, yaml.ScalarNode):
        if node.tag in (_CORE + "int", _CORE + "float") and len(node.value) > _MAX_DIGITS:
            raise ReloomError(f"{file} has a number past the limit of {_MAX_DIGITS} digits.", code="limit")
        return []
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    keys = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != _CORE + "merge":
            if (key.tag, key.value) in keys:
                raise ReloomError(f"{file} has the key {key.value!r:.200} twice.")
            keys.add((key.tag, key.value))
    return [child for pair in node.value for child in pair]
