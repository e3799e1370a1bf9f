"""Runs Python on the values of `values.py`. What it cannot follow becomes unknown, and is then not checked."""

import ast
import builtins
import inspect
import linecache
import operator
from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from tracing import library
from tracing.library import Bound, Extras, attribute, set_attribute, subscript
from tracing.values import (
    MISSING,
    Array,
    Choice,
    Formula,
    Instance,
    Items,
    Raises,
    branch,
    concrete,
    for_each,
    formula,
    items,
    listed,
    now,
    put,
    settled,
    spread,
    term,
    truth,
    unknown,
)

_DEEPEST = 40
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitOr: "or_", ast.BitAnd: "and_", ast.LShift: "lshift", ast.Eq: "eq", ast.NotEq: "ne",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_CHANGE_IN_PLACE = {"append", "extend", "insert", "update", "pop", "setdefault", "remove", "sort", "reverse"}


@dataclass
class Closure:
    node: ast.AST
    frame: "Frame"


@cache
def _definition(code):
    """Only the function's own lines are parsed, which is much quicker than its file."""
    lines, first = linecache.getlines(code.co_filename), code.co_firstlineno - 1
    indent, last = len(lines[first]) - len(lines[first].lstrip()), max(n or 0 for *_, n in code.co_lines())
    while last < len(lines) and not lines[last][: indent + 1].strip():
        last += 1
    tree = ast.parse("if 1:\n" * bool(indent) + "".join(lines[first:last])).body[0]
    return tree.body[0] if indent else tree


@cache
def _has(node, kinds):
    """Whether a statement of these kinds in `node` leaves it."""
    if isinstance(node, ast.FunctionDef | ast.expr):
        return False
    inner = ast.Return if isinstance(node, ast.For | ast.While) and issubclass(ast.Return, kinds) else kinds
    if isinstance(node, ast.For | ast.While) and inner is not ast.Return:
        return False
    return isinstance(node, kinds) or any(_has(child, inner) for child in ast.iter_child_nodes(node))


@cache
def _targets(node):
    return [
        each
        for each in ast.walk(node)
        if isinstance(each, ast.Name | ast.Attribute) and isinstance(each.ctx, ast.Store)
    ]


def call(function, arguments, keywords):
    return spread(lambda each: _call(each, arguments, keywords), function)


def _call(function, arguments, keywords):
    if function is MISSING or function is None:
        raise Raises
    if isinstance(function, Bound):
        return _call(function.function, [function.owner, *arguments], keywords)
    if isinstance(function, Closure):
        frame = Frame(function.frame.outer, function.frame)
        return frame.run(function.node, arguments, keywords, function.frame.evaluate)
    if (result := library.call(function, arguments, keywords, call)) is not NotImplemented:
        return result
    function = inspect.unwrap(function)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    frame = Frame(ChainMap({name: cell.cell_contents for name, cell in cells}, function.__globals__))
    return frame.run(_definition(function.__code__), arguments, keywords, frame.evaluate)


def binary(name, left, right):
    left, right = settled(left), settled(right)
    if isinstance(left, Array) or isinstance(right, Array):
        array, other = (left, right) if isinstance(left, Array) else (right, left)
        return Array(unknown() if isinstance(other, Array) else array.shape)
    if name == "add" and isinstance(left, Items) and isinstance(right, Choice):
        return Items([*left.entries, *listed(right).entries])
    if name == "add" and isinstance(left, Items) and isinstance(right, Items):
        return Items([*left.entries, *right.entries])
    if name == "add" and isinstance(left, tuple) and isinstance(right, tuple):
        return left + right
    try:
        result = getattr(operator, name)(concrete(left), concrete(right))
    except (LookupError, TypeError):
        return formula(name, left, right)
    return items(result) if isinstance(result, list) else result


def _negated(value):
    return formula("not", test) if isinstance(test := truth(value), Formula) else not test


def _compared(sign, left, right):
    if isinstance(sign, ast.IsNot | ast.NotIn):
        return _negated(_compared(ast.Is() if isinstance(sign, ast.IsNot) else ast.In(), left, right))
    if isinstance(sign, ast.Is):
        is_open = isinstance(right, Formula | Choice)
        return spread(
            lambda each: (
                formula("is", each, right) if isinstance(each, Formula) or is_open else each is right
            ),
            left,
        )
    if isinstance(sign, ast.In):
        return spread(lambda each: library.contains(each, left), right)
    return binary(_OPERATORS[type(sign)], left, right)


class Frame:
    def __init__(self, outer, parent=None):
        self.outer, self.parent, self.names, self.born = outer, parent, {}, now.path
        self.owner = parent.owner if parent else None

    def run(self, node, arguments, keywords, evaluate):
        signature, keywords = node.args, dict(keywords)
        extras, named = keywords.pop(None, None), [*signature.posonlyargs, *signature.args]
        defaults = (
            [None] * (len(named) - len(signature.defaults)) + signature.defaults + signature.kw_defaults
        )
        for place, (name, default) in enumerate(zip([*named, *signature.kwonlyargs], defaults, strict=True)):
            if place < min(len(arguments), len(named)):
                value = arguments[place]
            elif name.arg in keywords:
                value = keywords.pop(name.arg)
            else:
                value = unknown() if default is None else evaluate(default)
                if extras is not None:
                    value = extras.pop(name.arg, value) if isinstance(extras, Extras) else unknown()
            self.names[name.arg] = value
        if signature.vararg:
            self.names[signature.vararg.arg] = tuple(arguments[len(named) :])
        if signature.kwarg:
            for name, value in keywords.items() if isinstance(extras, Extras) else ():
                put(extras.added, name, value)
            self.names[signature.kwarg.arg] = keywords if extras is None else extras
        self.owner = self.owner or next(iter(arguments), None)
        if now.depth > _DEEPEST:
            return unknown()
        now.depth += 1
        try:
            return self.evaluate(node.body) if isinstance(node, ast.Lambda) else self.block(node.body)
        finally:
            now.depth -= 1

    def block(self, statements):
        """Gives what the function returns. Where a branch may leave, the rest of the block runs within each branch."""
        for number, node in enumerate(statements):
            rest = statements[number + 1 :]
            try:
                if isinstance(node, ast.Return):
                    return node.value and self.evaluate(node.value)
                if isinstance(node, ast.Continue):
                    return None
                if isinstance(node, ast.With | ast.Try):
                    return self.block(node.body + rest)
                if isinstance(node, ast.If) and _has(node, (ast.Return, ast.Continue)):
                    return self.either(node, rest)
                self.execute(node)
            except Raises:
                raise
            except Exception as error:
                library.given_up[f"{error!r:.70} in {ast.unparse(node).partition(chr(10))[0]:.70}"] += 1
                self.forget(node)
                if isinstance(self.owner, Instance) and not isinstance(node, ast.Assign | ast.Return):
                    self.owner.is_open = True
                if _has(node, ast.Return):
                    return unknown()
        return None

    def either(self, node, rest):
        test = self.evaluate(node.test)
        return branch(test, lambda: self.block(node.body + rest), lambda: self.block(node.orelse + rest))

    def forget(self, node, but_lists=False):
        grown = (
            [each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)] if but_lists else []
        )
        for target in _targets(node):
            with suppress(Exception):
                if not (target in grown and isinstance(self.evaluate(target), Items | Instance)):
                    self.assign(target, unknown())

    def execute(self, node):
        match node:
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign() if node.value:
                self.assign(node.target, self.evaluate(node.value))
            case ast.AugAssign():
                old, value = settled(self.evaluate(node.target)), self.evaluate(node.value)
                if isinstance(node.op, ast.Add) and isinstance(old, Items | Instance):
                    call(attribute(old, "extend", call), [value], {})
                elif not isinstance(old, Array):
                    self.assign(node.target, binary(_OPERATORS[type(node.op)], old, value))
            case ast.If():
                self.either(node, [])
            case ast.For():
                self.loop(node)
            case ast.While() if not any(isinstance(each, ast.Call) for each in ast.walk(node)):
                self.forget(node)
            case ast.Raise():
                raise Raises
            case ast.Delete():
                for target in node.targets:
                    self.assign(target, MISSING)
            case ast.FunctionDef():
                self.names[node.name] = Closure(node, self)
            case ast.Import() | ast.ImportFrom():
                package = {"__package__": self.outer["__package__"]}
                exec(compile(ast.Module([node], []), "", "exec"), package, self.names)
            case ast.Pass() | ast.Assert() | ast.AnnAssign():
                pass
            case _:
                raise NotImplementedError(type(node).__name__)

    def fills(self, node):
        """Follows a loop that only sets entries of one list or mapping."""
        match node.body:
            case [
                ast.Assign(targets=[ast.Subscript(value=ast.Name() | ast.Attribute() as owner, slice=key)])
            ]:
                entry = ast.Tuple([key, node.body[0].value])
                pairs = self.evaluate(ast.ListComp(entry, [ast.comprehension(node.target, node.iter, [])]))
                old = self.evaluate(owner)
                holds_modules = any(library.holds_module(pair) for _, pair in pairs.entries)
                if not (pairs.is_fixed or holds_modules or isinstance(old, Instance | Array | Extras)):
                    self.assign(owner, formula("set_all", old, pairs))
                    return True
        return False

    def loop(self, node):
        if any(_has(statement, (ast.Return, ast.Break)) for statement in node.body):
            raise NotImplementedError("a loop that is left early")
        if self.fills(node):
            return
        outside, is_open = now.path, False

        def turn(value):
            nonlocal is_open
            # What one turn leaves for the next is not followed when their number is open.
            if any(not hasattr(step, "test") for step in now.path[len(outside) :]):
                is_open = True
                self.forget(node, but_lists=True)
            self.assign(node.target, value)
            self.block(node.body)

        for_each(self.evaluate(node.iter), turn)
        if is_open:
            self.forget(node, but_lists=True)

    def assign(self, target, value):
        match target:
            case ast.Name():
                put(self.names, target.id, value, self.born)
            case ast.Attribute():
                owner = self.evaluate(target.value)
                if (
                    isinstance(owner, Formula)
                    and isinstance(target.value, ast.Subscript)
                    and isinstance(self.owner, Instance)
                ):
                    self.owner.is_doubtful = True  # It changes one of the modules that a loop made.
                set_attribute(owner, target.attr, value, call)
            case ast.Tuple() | ast.List():
                for place, inner in enumerate(target.elts):
                    self.assign(inner, subscript(value, place, call))
            case ast.Subscript():
                key = self.evaluate(target.slice)
                spread(
                    lambda owner: self.assign_item(target.value, owner, key, value),
                    self.evaluate(target.value),
                )
            case _:
                raise NotImplementedError(type(target).__name__)

    def assign_item(self, node, owner, key, value):
        if isinstance(owner, Instance):
            library.add_child(owner, key, value)
        elif isinstance(owner, dict | Extras) and isinstance(key, str | int):
            put(owner.added if isinstance(owner, Extras) else owner, key, value)
        elif not isinstance(owner, Array):
            self.assign(node, formula("set", owner, key, value))

    def lookup(self, name):
        if name in self.names:
            return settled(self.names[name])
        if self.parent:
            return self.parent.lookup(name)
        return self.outer[name] if name in self.outer else getattr(builtins, name)

    def evaluate(self, node):
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self.lookup(node.id)
            case ast.Attribute():
                return attribute(self.evaluate(node.value), node.attr, call)
            case ast.Call():
                return self.call(node)
            case ast.BinOp():
                return binary(_OPERATORS[type(node.op)], self.evaluate(node.left), self.evaluate(node.right))
            case ast.UnaryOp(op=ast.Not()):
                return _negated(self.evaluate(node.operand))
            case ast.UnaryOp(op=ast.USub()):
                return binary("sub", 0, self.evaluate(node.operand))
            case ast.BoolOp():
                return self.boolean(isinstance(node.op, ast.And), node.values)
            case ast.Compare():
                values = [self.evaluate(each) for each in (node.left, *node.comparators)]
                first, *others = map(_compared, node.ops, values, values[1:])
                return formula("and", first, *others) if others else first
            case ast.IfExp():
                test = self.evaluate(node.test)
                return branch(test, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))
            case ast.Set():
                return formula("unique", self.sequence(node.elts))
            case ast.List():
                return self.sequence(node.elts)
            case ast.Tuple():
                found = self.sequence(node.elts)
                return tuple(value for _, value in found.entries) if found.is_fixed else found
            case ast.Dict():
                return self.mapping(node)
            case ast.Subscript():
                return subscript(self.evaluate(node.value), self.evaluate(node.slice), call)
            case ast.Slice():
                return slice(*(each and self.evaluate(each) for each in (node.lower, node.upper, node.step)))
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                Frame(self.outer, self).comprehend(node, node.generators, found := Items())
                if isinstance(node, ast.SetComp):
                    return formula("unique", found)
                return library.as_mapping(found) if isinstance(node, ast.DictComp) else found
            case ast.JoinedStr():
                parts = [self.evaluate(each) for each in node.values]
                is_fixed = all(isinstance(part, str | int) for part in parts)
                return "".join(map(str, parts)) if is_fixed else formula("text", *parts)
            case ast.FormattedValue() if not node.format_spec:
                return self.evaluate(node.value)
            case ast.NamedExpr():
                self.assign(node.target, value := self.evaluate(node.value))
                return value
            case ast.Lambda():
                return Closure(node, self)
        return unknown()

    def boolean(self, is_and, nodes):
        first = self.evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        outcomes = (lambda: self.boolean(is_and, nodes[1:]), lambda: first)
        return branch(first, *(outcomes if is_and else outcomes[::-1]))

    def sequence(self, nodes):
        found = Items()
        for node in nodes:
            if isinstance(node, ast.Starred):
                for_each(self.evaluate(node.value), found.append)
            else:
                found.append(self.evaluate(node))
        return found

    def mapping(self, node):
        found = {}
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            key, value = key_node and self.evaluate(key_node), self.evaluate(value_node)
            if key_node and isinstance(key, Formula | Choice):
                key_node, value = None, formula("dict", [[key, value]])
            more = {key: value} if key_node else value
            is_fixed = isinstance(found, dict) and isinstance(more, dict)
            found = found | more if is_fixed else formula("or_", found, more)
        return found

    def comprehend(self, node, generators, found):
        if not generators:
            is_pair = isinstance(node, ast.DictComp)
            value = (
                (self.evaluate(node.key), self.evaluate(node.value)) if is_pair else self.evaluate(node.elt)
            )
            return found.append(value)

        def turn(value):
            self.born = now.path
            self.assign(generators[0].target, value)
            test = self.boolean(True, generators[0].ifs) if generators[0].ifs else True
            branch(test, lambda: self.comprehend(node, generators[1:], found), lambda: None)

        return for_each(self.evaluate(generators[0].iter), turn)

    def call(self, node):
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            return library.Super(
                self.evaluate(node.args[0]) if node.args else self.outer["__class__"], self.owner
            )
        given, keywords = self.sequence(node.args), {}
        arguments = [value for _, value in given.entries] if given.is_fixed else [library.Spread(given)]
        for keyword in node.keywords:
            value = settled(self.evaluate(keyword.value))
            keywords |= value if keyword.arg is None and isinstance(value, dict) else {keyword.arg: value}
        if not isinstance(node.func, ast.Attribute):
            return call(self.evaluate(node.func), arguments, keywords)

        def method(owner):
            name = node.func.attr
            if isinstance(owner, Formula) and name in _CHANGE_IN_PLACE:
                return self.change(node.func.value, owner, name, arguments)
            return call(attribute(owner, name, call), arguments, keywords)

        return spread(method, self.evaluate(node.func.value))

    def change(self, node, owner, name, arguments):
        """Follows a change to a list or a mapping of the config, by assigning the result."""
        value = formula("call", "get", owner, *arguments) if name in ("pop", "setdefault") else None
        match name:
            case "pop":
                changed = formula("without", owner, *arguments[:1])
            case "setdefault":
                changed = formula("set", owner, arguments[0], value)
            case "update" | "extend":
                changed = formula("or_" if name == "update" else "add", owner, term(arguments[0]))
            case "append":
                changed = formula("add", owner, arguments)
            case _:
                changed = unknown()
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            self.assign(node, changed)
        return value
