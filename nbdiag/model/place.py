"""Places in the user's code, and edits of it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType

from nbdiag.model.text import Text, tr


@dataclass(frozen=True)
class Location:
    """One line of a cell (`cell` is its execution count) or of a file, numbered as the user sees it."""

    line: int
    source: str = ""
    cell: int | None = None
    file: str | None = None
    function: str = ""

    @property
    def where(self) -> Text:
        """In words, as in "cell 5, line 3" or "model.py, line 12"."""
        if self.file is not None:
            name = re.split(r"[\\/]", self.file)[-1]
            return tr("{name}, line {line}", name=name, line=self.line)
        if self.cell is None:
            return tr("line {line}", line=self.line)
        return tr("cell {cell}, line {line}", cell=self.cell, line=self.line)


Locate = Callable[[CodeType, int], Location | None]
"""Maps running code and a line number to the user's own line, or to None for an installed package."""

_INSTALLED = ("/site-packages/", "/dist-packages/", "/lib/python2", "/lib/python3", "/lib64/python3", ".egg/")
# On Windows the standard library is `Lib`, right under the interpreter's folder.
_WINDOWS_STDLIB = re.compile(
    r"/[a-z]:/(.*/)?(python[\d.-]*|c?python-3[^/]*|(ana|mini)(conda|forge)\d?|envs/[^/]+)/lib/"
)
_GENERATED = re.compile(
    r"/(unsloth_compiled_cache|(transformers|diffusers|datasets|evaluate)_modules|torch_extensions)/"
    r"|/huggingface/(modules|hub)/|/models--[^/]+/snapshots/|/torch/hub/"
    r"|/torchinductor_[^/]*/|/c[a-z2-7]{51}\.py$"  # Inductor's cache, and its files wherever that was moved to
    r"|_[A-Z]\w*_(propagate|edge_updater)_\w{8}\.py$|/pyg/message_passing/"  # PyG's, named for the layer's class
)


def is_installed(path: str) -> bool:
    """Whether a path, from any machine, lies in an installed package or the standard library."""
    path = "/" + path.replace("\\", "/").lower()
    return path.startswith("/<frozen") or any(part in path for part in _INSTALLED) or bool(_WINDOWS_STDLIB.match(path))


def is_generated(path: str) -> bool:
    """Whether a library wrote or downloaded the file, so that no edit of the user's belongs in it."""
    return bool(_GENERATED.search("/" + path.replace("\\", "/")))


@dataclass(frozen=True)
class Edit:
    """`new` replaces the whole lines `old`, which stand from `line` on in a cell or a file."""

    cell: int | None
    file: str | None
    line: int
    old: str
    new: str


@dataclass(frozen=True)
class EditedSource:
    """A cell's whole text with a fix's edits made, or the checksum that a file had before them."""

    cell: int | None
    file: str | None
    text: str = ""
    checksum: int | None = None


def applied(text: str, edits: Iterable[Edit]) -> str:
    """`text` with the edits made. Raises LookupError if the lines that one replaces are not there."""
    lines = text.split("\n")
    for edit in sorted(edits, key=lambda edit: -edit.line):
        old = edit.old.split("\n")
        span = slice(edit.line - 1, edit.line - 1 + len(old))
        if lines[span] != old:
            raise LookupError(f"line {edit.line} is no longer {old[0]!r}")
        lines[span] = [edit.new]
    return "\n".join(lines)
