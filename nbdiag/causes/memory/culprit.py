"""One reason why the GPU's memory ran out, in words."""

from dataclasses import dataclass

from nbdiag.model.explanation import Fix, Mark
from nbdiag.model.memory import Holder
from nbdiag.model.text import Text

FREE = "%nbdiag free"


@dataclass(frozen=True)
class Culprit:
    """`reason` is a stable name for the case. `bars` are the holders that it covers, or the name of another bar."""

    reason: str
    size: int
    title: Text
    summary: Text
    fixes: tuple[Fix, ...]
    bars: tuple[Holder | str, ...] = ()
    marks: tuple[Mark, ...] = ()
