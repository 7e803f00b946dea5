"""Hear what is written to fd 2, where device asserts go, while it still reaches its old destination."""

import os
import select
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from nbdiag.notebook.capture.relay import LEAVE

_BOOTSTRAP = "import sys; sys.path.append(sys.argv.pop(1)); from nbdiag.notebook.capture.relay import main; main()"


class Tap:
    def __init__(self, ending: Path) -> None:
        self._control, theirs = socket.socketpair()
        self._control.settimeout(5)
        reading, writing = os.pipe()
        try:
            arguments = [str(Path(__file__).parents[3]), str(theirs.fileno()), str(ending)]
            self._starter = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, *arguments],
                stdin=reading,
                stdout=2,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
            )
            self._pipe = os.dup(writing)
            self._old: int | None = os.dup(2)
            os.dup2(writing, 2)
        finally:
            theirs.close()
            os.close(reading)
            os.close(writing)

    @property
    def destination(self) -> int:
        """What is written here goes where fd 2 used to lead, and is not heard."""
        return 2 if self._old is None else self._old

    def take(self) -> str:
        """All that was written since the last call, or its start and end if that was much."""
        if self._old is None:
            return ""
        try:
            self._starter.wait()
            if self._is_silent():
                return ""
            self._control.sendall(b"t")
            self._receive(1)
            return self._receive(int.from_bytes(self._receive(4), "big")).decode(errors="replace")
        except OSError:
            self.close()  # Without the relay, every write to fd 2 would fail.
            return ""
        except KeyboardInterrupt:
            self.close()  # Half an answer would put every later one out of step.
            raise

    def close(self) -> None:
        if self._old is None:
            return
        old, self._old = self._old, None
        if os.path.samestat(os.fstat(2), os.fstat(self._pipe)):
            os.dup2(old, 2)
        os.close(self._pipe)
        os.close(old)
        with suppress(OSError), self._control:
            self._control.sendall(LEAVE)
        self._starter.wait()

    def _is_silent(self) -> bool:
        """Whether nothing was written, without waking the relay. Linux counts a pipe's bytes at either end."""
        if sys.platform != "linux":
            return False
        import fcntl
        import termios

        unread, announced = fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)), select.poll()
        announced.register(self._control, select.POLLIN)
        return not any(unread) and not announced.poll(0)

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := self._control.recv(size - len(data))):
                raise ConnectionResetError
            data += piece
        return data
