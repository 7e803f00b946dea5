"""The lines that interpret the bad data or the model's output: they compare it, look it up, round it or shift it.

Most have not run yet, so the model's output is followed by name.
"""

import ast
import functools
from collections.abc import Iterator

from nbdiag.repair.fork.bad_data import BadData, bad_data
from nbdiag.repair.fork.dataflow import last_name
from nbdiag.repair.fork.run import ObservedRun, operands
from nbdiag.usercode.names import names_in
from nbdiag.usercode.safe_inspect import is_module

_LOOKUPS = ("isin", "map", "replace")
_INTERPRETING = (*_LOOKUPS, "sigmoid", "expit", "round", "inverse_transform")
_FORGETTING = ("len", "size", "shape", "sum", "mean", "backward", "numel")


@functools.cache
def readers(run: ObservedRun) -> list[ast.expr]:
    data = bad_data(run)
    if data and not data.is_label:
        return list(by_value(data))
    return list(dict.fromkeys([*_of_the_output(run), *(by_value(data) if data else ())]))


def by_value(data: BadData) -> Iterator[ast.expr]:
    """As `df.stars != 3`, and a legend such as `{1: "walk", 2: "run"}`."""
    run, holding = data.run, {one.node for one in data.everywhere}
    for node in run.seen:
        if isinstance(node, ast.Dict) and {key and run.value(key) for key in node.keys} == set(data.values):
            yield node
        elif isinstance(node, ast.Compare) and holding.intersection(operands(node)):
            others = (one for one in operands(node) if one not in holding and _is_number(run, one))
            if any(run.value(one) in data.values for one in others):
                yield node
        elif isinstance(node, ast.Call) and _is_lookup(run, node) and getattr(node.func, "value", None) in holding:
            yield node


def _is_lookup(run: ObservedRun, call: ast.Call) -> bool:
    return run.callee(call) in _LOOKUPS and run.of(call).kind.__name__ == "Series"


def _is_number(run: ObservedRun, node: ast.expr) -> bool:
    return type(run.value(node)) in (int, float)


def _of_the_output(run: ObservedRun) -> Iterator[ast.expr]:
    called = (
        call.func for call in run.calls() if is_module(model := run.value(call.func)) and list(model.parameters())
    )
    models = {ast.unparse(func) for func in called if not _is_in_forward(run, func)}
    nodes = [node for node in run.code_in_use if not _is_in_forward(run, node)]
    outputs: set[str] = set()

    def is_output(node: ast.AST) -> bool:
        name = last_name(node.func if isinstance(node, ast.Call) else node).lower()
        if (
            name in _FORGETTING
            or isinstance(node, ast.Compare)
            or any(word in name for word in ("loss", "crit", "entropy"))
        ):
            return False
        if isinstance(node, ast.Call) and ast.unparse(node.func) in models:
            return True
        return node.id in outputs if isinstance(node, ast.Name) else any(map(is_output, ast.iter_child_nodes(node)))

    known = -1
    while known < len(outputs):
        known = len(outputs)
        for node in nodes:
            match node:
                case (
                    ast.Assign(targets=[target], value=value)
                    | ast.For(target=target, iter=value)
                    | ast.comprehension(target=target, iter=value)
                ):
                    outputs |= {one.id for one in ast.walk(target) if isinstance(one, ast.Name) and is_output(value)}
                case ast.Call(func=ast.Attribute(attr="append" | "extend", value=results), args=[value]):
                    outputs |= names_in(results).reads if is_output(value) else set()
    for node in nodes:
        match node:
            case (
                ast.Compare(left=value, comparators=[ast.Constant() | ast.UnaryOp()])
                | ast.Compare(left=value, ops=[ast.Gt() | ast.GtE() | ast.Lt() | ast.LtE()])
            ):
                if is_output(value):
                    yield node
            case ast.BinOp(left=value, op=ast.Add() | ast.Sub(), right=ast.Constant()) if is_output(value):
                yield node
            case ast.Subscript(value=table, slice=index) if is_output(index) and not is_output(table):
                yield node
            case ast.Call(func=function) if last_name(function) in _INTERPRETING and is_output(node):
                yield node


def _is_in_forward(run: ObservedRun, node: ast.AST) -> bool:
    return getattr(run.flow.scope(node), "name", "") == "forward"
