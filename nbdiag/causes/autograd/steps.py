"""Words for the lines that built, changed and freed a graph."""

from nbdiag.model.explanation import Mark
from nbdiag.model.fault import GraphStep
from nbdiag.model.text import Text, code, joined, tr


def place_of(step: GraphStep) -> Text:
    location = step.scene.location
    return location.where if location else tr("a library's code")


def mark(label: Text, step: GraphStep | None, is_origin: bool = False) -> list[Mark]:
    """None or one."""
    if step is None or step.scene.location is None:
        return []
    notes = []
    if step.scene.module:
        notes.append(tr("in {module}", module=code(step.scene.module)))
    if step.scene.loops:
        values = joined((code(f"{name} = {value}") for name, value in step.scene.loops), "items")
        notes.append(tr("at {values}", values=values))
    return [Mark(label, step.scene.location, joined(notes, "clauses") if notes else None, is_origin)]
