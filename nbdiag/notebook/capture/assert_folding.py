"""Fold a device assert's lines, one for each failing thread, into the first with a count. All else is unchanged."""

import re

_SIGN = b"] Assertion `"
_THREAD = re.compile(rb"block: \[\d+,\d+,\d+\], thread: \[\d+,\d+,\d+\](?= Assertion `)")
_LONGEST_LINE = 1 << 16


class AssertFolder:
    """It holds asserts back until other text follows them, or until `release`."""

    def __init__(self) -> None:
        self._held: dict[bytes, tuple[bytes, int]] = {}  # by the line without its thread: the first, and the count
        self._unfinished = b""  # A read may end in the middle of one more of them.

    def fold(self, data: bytes) -> bytes:
        if not self._held and _SIGN not in data:
            return data
        *lines, unfinished = (self._unfinished + data).split(b"\n")
        self._unfinished, passed = b"", []
        for line in lines:
            key, is_assert = _THREAD.subn(b"", line)
            if is_assert:
                first, count = self._held.get(key, (line, 0))
                self._held[key] = first, count + 1
            else:
                passed += [self.release(), line, b"\n"]
        self._unfinished = unfinished
        # A progress bar never ends its line, and must not wait.
        if not self._held or b"\r" in unfinished or len(unfinished) > _LONGEST_LINE:
            passed.append(self.release())
        return b"".join(passed)

    def release(self) -> bytes:
        lines = [line + (b" [x%d]\n" % count if count > 1 else b"\n") for line, count in self._held.values()]
        unfinished, self._held, self._unfinished = self._unfinished, {}, b""
        return b"".join(lines) + unfinished
