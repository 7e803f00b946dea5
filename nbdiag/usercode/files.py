"""Make edits in a file of the user's, in its own encoding and with its own line ends."""

import difflib
import io
import itertools
import os
import shutil
import tokenize
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nbdiag.model.place import Edit


def edited(content: bytes, edits: Iterable[Edit]) -> bytes:
    """Raises UnicodeError if the file's encoding cannot hold the new text."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    lines = io.StringIO(content.decode(encoding), newline="").readlines()
    usual = _line_end(lines[0]) or "\n"
    for edit in sorted(edits, key=lambda edit: -edit.line):
        span = slice(edit.line - 1, edit.line + edit.old.count("\n"))
        lines[span] = [edit.new.replace("\n", _line_end(lines[span][0]) or usual) + _line_end(lines[span][-1])]
    return "".join(lines).encode(encoding)


def has_edits(content: bytes, edits: Iterable[Edit]) -> bool:
    """Whether the new lines stand where the edits would have put them."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    lines, added = content.decode(encoding).replace("\r\n", "\n").split("\n"), 0
    for edit in sorted(edits, key=lambda edit: edit.line):
        new = edit.new.split("\n")
        if lines[edit.line - 1 + added :][: len(new)] != new:
            return False
        added += edit.new.count("\n") - edit.old.count("\n")
    return True


def replace_content(path: Path, content: bytes) -> Path:
    """Returns the backup. The file is written in place, so that links to it and its mode stay.

    It gets all the room that it needs before any of its text is replaced, so a full disk leaves it whole.
    """
    names = (path.with_name(f"{path.name}.orig{number or ''}") for number in itertools.count())
    backup, size = next(name for name in names if not (name.exists() or name.is_symlink())), path.stat().st_size
    try:
        shutil.copy2(path, backup)
        with path.open("ab") as file:
            file.write(b"\n" * (len(content) - size))
    except OSError:
        backup.unlink(missing_ok=True)
        with suppress(OSError):
            os.truncate(path, size)
        raise
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
    return backup


def unified_diff(name: str, old: bytes, new: bytes) -> bytes:
    """A patch that `git apply` and `patch -p1` take."""
    before, after = (io.BytesIO(content).readlines() for content in (old, new))
    old_name, new_name = (f"{side}/{name}\t".encode() for side in "ab")  # The tab ends a name that has spaces.
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, old_name, new_name)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _line_end(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]
