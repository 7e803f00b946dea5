"""Rewrite the user's text so that each expression reports its value. Every line keeps its number."""

import ast
from collections.abc import Callable, Iterator

from nbdiag.model.place import applied
from nbdiag.usercode.document import Document
from nbdiag.usercode.edits import edits_of, surround

RECORD = "__nbdiag_seen__"
_REPORTED = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.List, ast.Tuple, ast.Dict, ast.ListComp, ast.DictComp),
)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)
_UNTOUCHED_FIELDS = ("annotation", "returns", "decorator_list", "pattern", "type_params")
_DEEPEST = 40  # Each level takes three brackets, and Python's parser allows 200.
_COMPILERS = ("jit", "script", "compile", "vectorize", "kernel")


def instrumented(document: Document, number: Callable[[ast.expr], int]) -> str:
    """The text with `RECORD(number, expression)` in place of each expression."""
    nodes = list(_reported(document.tree, skip_functions="jit.script" in document.text))
    pairs = [surround(document, node, f"({RECORD}({number(node)}, (", ")))") for node in nodes]
    # Where several begin or end at one place, the outer opens first and closes last.
    return applied(document.text, edits_of([*(end for _, end in reversed(pairs)), *(start for start, _ in pairs)]))


def _reported(node: ast.AST, skip_functions: bool, depth: int = 0) -> Iterator[ast.expr]:
    """Outer expressions before inner ones."""
    if depth > _DEEPEST or isinstance(node, ast.JoinedStr):
        return
    if isinstance(node, ast.FunctionDef) and (skip_functions or _compiled(node)):
        return
    if isinstance(node, _REPORTED) and not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        is_slice = isinstance(node, ast.Tuple) and any(isinstance(part, ast.Slice) for part in node.elts)
        if not is_slice:
            yield node
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.Constant) and isinstance(node, _ASSIGNMENTS) and field == "value":
                yield child  # to know when the variable was set
            elif isinstance(child, ast.AST) and field not in _UNTOUCHED_FIELDS:
                yield from _reported(child, skip_functions, depth + isinstance(child, ast.expr))


def _compiled(function: ast.FunctionDef) -> bool:
    """A compiler that reads the function's source or byte code would not know our call."""
    return any(word in ast.unparse(decorator) for decorator in function.decorator_list for word in _COMPILERS)
