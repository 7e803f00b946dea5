"""The front end's request that the kernel is serving."""

from typing import Any


def request_part(shell: Any, part: str) -> dict[str, Any]:
    """Its `header`, `metadata` or `content`. Empty in a terminal, and in ipykernel 6 before the first request."""
    return dict((getattr(shell, "parent_header", None) or {}).get(part, {}))
