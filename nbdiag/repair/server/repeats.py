"""Cells that ran more than once, and each time changed a variable from what the run before had left."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbdiag.model.cell import Cell
from nbdiag.model.place import Location
from nbdiag.usercode.document import Document
from nbdiag.usercode.names import names_in


@dataclass(frozen=True)
class Repeat:
    counts: tuple[int, ...]  # of the runs, oldest first
    variable: str
    line: Location  # of the statement that changes it


def repeats(cells: Sequence[Cell]) -> list[Repeat]:
    """Among the cells before the last. A run after the variable was made anew does not count as a repeat."""
    documents = [Document(cell.source, cell.count) for cell in cells[:-1] if cell.outcome in ("ok", "unknown")]
    found: dict[str, Repeat] = {}
    for at, newest in reversed(list(enumerate(documents))):
        for statement, variable in () if newest.text.strip() in found else _updates(newest):
            counts = []
            for earlier in reversed(documents[: at + 1]):
                if earlier.text.strip() == newest.text.strip():
                    counts.append(earlier.cell or 0)
                elif variable in _made_anew(earlier.tree.body):
                    break
            if len(counts) > 1:
                found.setdefault(newest.text.strip(), Repeat(tuple(counts[::-1]), variable, newest.location(statement)))
    return list(found.values())


def _updates(document: Document) -> Iterator[tuple[ast.stmt, str]]:
    """Statements like `y = y - 1`, `df["y"] -= 1` and `df.drop(..., inplace=True)`, on an older variable."""
    for at, top in enumerate(document.tree.body):
        fresh = _made_anew(document.tree.body[: at + 1])
        for node in () if isinstance(top, ast.FunctionDef | ast.ClassDef) else ast.walk(top):
            changed: list[ast.expr] = []
            if isinstance(node, ast.Assign | ast.AugAssign):
                changed = node.targets if isinstance(node, ast.Assign) else [node.target]
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                method = getattr(call.func, "attr", "")
                is_in_place = method.endswith("_") or method in ("append", "extend", "insert", "update")
                changed = [call.func] if is_in_place or any(given.arg == "inplace" for given in call.keywords) else []
            names = {inner.id for target in changed for inner in ast.walk(target) if isinstance(inner, ast.Name)}
            for variable in sorted(names & names_in(node).reads - fresh) if changed else ():
                yield document.statement(node), variable


def _made_anew(statements: Sequence[ast.stmt]) -> set[str]:
    made: set[str] = set()
    for statement in statements:
        use = names_in(statement)
        made |= use.sets - use.reads
    return made
