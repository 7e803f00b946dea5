"""What a recovery will bring back, or has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Obstacle = Literal["no-ipc", "too-early", "no-room", "failed-check"]
"""Why a dead context cannot be read."""


@dataclass(frozen=True)
class Inventory:
    back: tuple[str, ...] = ()  # the most valuable first, and without what is only imported
    on_gpu: tuple[str, ...] = ()  # the variables that had values there, whether or not they come back
    gpu_bytes: int = 0
    step: int | None = None  # of the training's state
    ahead: int | None = 0  # steps by which the user's own counters may be past that; None if that is not known
    obstacle: Obstacle | None = None
    from_copy: tuple[str, ...] = ()  # they have the values of the periodic copy
    copy_cell: int | None = None
    only_in_copy: tuple[str, ...] = ()  # to be loaded once the user has made the objects again
    renamed: Mapping[str, str] = field(default_factory=dict)  # by its new name, each local of the failing function
    unfinished: tuple[str, ...] = ()  # they hold GPU values that may have been made after the fault
    unfinished_parts: tuple[str, ...] = ()  # the same, where the weights of their models are known to be whole
    may_be_overwritten: bool = False  # a bad access may have written anywhere
    in_part: Mapping[str, str] = field(default_factory=dict)  # by variable, the type of a part that is not kept
    lost: tuple[str, ...] = ()
    made_at: tuple[tuple[int, int], ...] = ()  # the cells and lines that made the lost ones
    no_room: tuple[str, ...] = ()  # lost too, for want of disk
    unchecked: tuple[str, ...] = ()  # too large to look through beforehand
