"""Which statements and cells have to run again once some variables have changed."""

import ast
import difflib
from collections.abc import Sequence
from dataclasses import replace

from nbdiag.model.cell import Cell
from nbdiag.usercode.cell_text import unwrap
from nbdiag.usercode.document import Document
from nbdiag.usercode.names import names_in

_SAME_CELL = 0.6  # the share of its words that an edit keeps


class ChangedVariables:
    """Statements are shown to it in the order in which they run."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._names: set[str] = set()
        imports = (one for cell in cells for one in _statements(cell) if isinstance(one, ast.Import | ast.ImportFrom))
        self._imported = names_in(*imports).sets  # `torch.save(model)` does not change torch.

    def add(self, statement: ast.stmt) -> None:
        """The variables that it sets, writes into, or calls a method of for nothing but its effect."""
        self._names |= names_in(statement).sets
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return
        for node in ast.walk(statement):
            match node:
                case ast.Subscript(ctx=ast.Store(), value=owner) | ast.Attribute(ctx=ast.Store(), value=owner):
                    self._names |= names_in(owner).reads - self._imported
        match statement:
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))) if name not in self._imported:
                self._names.add(name)

    def reach(self, statement: ast.stmt) -> bool:
        """Whether it reads one of them. If so, its own are added."""
        if not names_in(statement).reads & self._names:
            return False
        self.add(statement)
        return True


def on_to_the_failure(new: Cell, cells: Sequence[Cell], tried: Sequence[Cell]) -> tuple[Cell, ...]:
    """If `new` is an edit of an earlier cell that feeds the last, which failed: the cells to run after it.

    Where one of those was itself edited and `tried`, that text runs.
    """
    at = _edited_one(new, cells)
    if at is None or at == len(cells) - 1:
        return ()
    edited = {_edited_one(one, cells): one for one in tried}
    changed = ChangedVariables(cells)
    for statement in _statements(new):
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            changed.add(statement)
    again = []
    for index in range(at + 1, len(cells)):
        cell, is_last = edited.get(index, cells[index]), index == len(cells) - 1
        needs = [changed.reach(statement) for statement in _statements(cell)]
        if is_last and not any(needs):
            return ()
        if is_last or (any(needs) and cells[index].outcome in ("ok", "unknown", "fault")):
            again.append(replace(cell, outcome="dead" if is_last else "ok", stopped_at=None, error="", training=None))
    return tuple(again)


def _edited_one(new: Cell, cells: Sequence[Cell]) -> int | None:
    """The newest of the cells that are most like it."""

    def likeness(index: int) -> float:
        words = (unwrap(cell.source)[1].split() for cell in (cells[index], new))
        return difflib.SequenceMatcher(None, next(words), next(words), autojunk=False).ratio()

    best = max(reversed(range(len(cells))), key=likeness, default=None)
    return best if best is not None and likeness(best) >= _SAME_CELL else None


def _statements(cell: Cell) -> list[ast.stmt]:
    return Document(unwrap(cell.source)[1]).tree.body
