"""Whether following an edit keeps the training: it does not if a statement that builds a model has to run again."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path

from nbdiag.formatting import listed
from nbdiag.model.text import Text, tr
from nbdiag.repair.dependents import ChangedVariables
from nbdiag.repair.program import Program
from nbdiag.usercode.document import Document
from nbdiag.usercode.names import names_in


def on_training(program: Program, models: Mapping[str, bool], is_all_replayed: bool) -> Iterator[Text]:
    """`models` tells which of them the replay trained. The kernel may have trained more than was replayed."""
    was_trained_unseen = not is_all_replayed and any(cell.training for cell in program.cells)
    built = _built_again(program)
    rebuilt = [name for name in models if name in built]
    if lost := [name for name in rebuilt if models[name]]:
        yield tr("It means building {names} again, so the training so far is lost.", names=listed(lost))
    elif rebuilt and was_trained_unseen:
        yield tr("It means building {names} again, so any training so far is lost.", names=listed(rebuilt))
    elif rebuilt:
        yield tr("It means building {names} again, which costs no training.", names=listed(rebuilt))
    elif any(models.values()) or (models and was_trained_unseen):
        yield tr("The training so far is kept.")


def _built_again(program: Program) -> set[str]:
    modules = {Path(home).stem for home in program.edited if isinstance(home, str)}
    changed, built = ChangedVariables(program.cells), set[str]()
    for cell in program.cells:
        unedited = set(map(ast.dump, Document(cell.source).tree.body))
        for statement in Document(program.text(cell.count)).tree.body:
            is_edited = ast.dump(statement) not in unedited or _imports(statement, modules)
            if is_edited:
                changed.add(statement)
            if is_edited or changed.reach(statement) or cell is program.cells[-1]:
                use = names_in(statement)
                built |= use.sets if isinstance(statement, ast.For | ast.While) else use.sets - use.reads
    return built


def _imports(statement: ast.stmt, modules: set[str]) -> bool:
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return False
    paths = [getattr(statement, "module", None) or "", *(alias.name for alias in statement.names)]
    return any(modules.intersection(path.split(".")) for path in paths)
