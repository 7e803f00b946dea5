"""A fault that was observed where it happened, and not just reported."""

from dataclasses import dataclass
from typing import Literal

from nbdiag.model.place import Location
from nbdiag.model.scene import Scene, Surroundings

Problem = Literal["too-large", "negative", "nan", "infinite", "zero-sum", "unordered", "mismatch"]


@dataclass(frozen=True)
class BadOperand:
    """The first offending element, in row-major order, of an operand that a kernel would assert on."""

    kind: Literal["index", "label", "probability", "distribution", "size"]
    op: str  # as users know it: embedding, gather, index, one_hot, nll_loss, binary_cross_entropy, ...
    role: str  # the operand's part in it: index, target, input, offsets, repeats, mask, ...
    problem: Problem  # zero-sum: `position` is the row; mismatch: `value` is the operand's total
    value: int | float
    limit: int | None  # the table's size or the number of classes
    position: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    bad: int = 1  # how many elements offend
    lowest: int | float | None = None  # over the operand, leaving out ignore_index
    highest: int | float | None = None
    dim: int | None = None
    ignore_index: int | None = None


@dataclass(frozen=True)
class Layout:
    """A tensor without its values. `alignment` is the largest power of two, up to 256, that divides its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    dtype: str = ""
    device: str = ""
    alignment: int | None = None


@dataclass(frozen=True)
class Operation:
    name: str
    operands: tuple[Layout, ...] = ()
    location: Location | None = None
    only_noticed: bool = False  # the context was dead already: a launch that torch never saw came just before


@dataclass(frozen=True)
class NanOrigin:
    """Where a NaN or infinity came from: an operation on finite inputs, or values that already held it."""

    source: Literal["operation", "data", "weights"]
    operation: Operation | None = None
    scene: Scene | None = None
    name: str = ""  # of the data or the weight
    in_backward: bool = False  # `operation.location` is then the forward line, where that is known
    made: Literal["nan", "inf"] = "nan"  # what first appeared: an infinity often turns into NaN later
    from_mask: bool = False  # the operation's only non-finite inputs were an intended mask, as in a row masked whole
    given: tuple[tuple[float, float], ...] = ()  # for each float input of the operation, bounds that held its values


@dataclass(frozen=True)
class GraphStep:
    """An operation that built, changed or freed a part of an autograd graph."""

    name: str
    scene: Scene
    by_optimizer: bool = False


@dataclass(frozen=True)
class SpoiltGraph:
    """A tensor that `forward` saved for the backward pass, and that `spoiler` changed or freed before that pass."""

    forward: GraphStep | None
    spoiler: GraphStep | None
    tensor: str = ""  # its name, if it has one
    is_weight: bool = False
    reuse: GraphStep | None = None  # what built on the graph after it was freed


@dataclass(frozen=True)
class Sample:
    """Enough of a bad operand to build it again. `values`, in row-major order, is empty for a large one."""

    dtype: str
    device: str
    values: tuple[int | float, ...] = ()


@dataclass(frozen=True)
class Fault:
    scene: Scene
    operand: BadOperand | None = None
    surroundings: Surroundings | None = None
    operation: Operation | None = None  # the launch that failed under blocking
    forward: Operation | None = None  # for a fault in backward, what made the node
    nan_origin: NanOrigin | None = None
    rank: int | None = None
    sample: Sample | None = None
    step: int | None = None  # the cell's first step after which a weight was not finite
    graph: SpoiltGraph | None = None
    kernel_line: Location | None = None  # where compute-sanitizer saw the access, if a cell defines that kernel
