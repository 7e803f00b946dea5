"""The numbers inside a value, column by column: which whole numbers occur how often, and how many are not finite."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbdiag.usercode.safe_inspect import is_a, is_tensor

Key = tuple[str | int, ...]  # the way to a column: () for an array, ("label",) in a table, (1,) in a tuple
_FEW = 64  # counted faster without NumPy
_MOST_VALUES, _MOST_FIELDS, _COST_OF_A_ROW = 2_000_000, 200, 20


@dataclass
class ColumnSummary:
    counts: Counter[int] = field(default_factory=Counter)  # empty unless all its finite values are whole
    size: int = 0
    non_finite: int = 0
    lowest: float = math.inf
    highest: float = -math.inf
    has_fractions: bool = False
    is_partial: bool = False  # a value was too large to read whole

    def add_whole(self, values: list[int]) -> None:
        self.size += len(values)
        if values:
            self.lowest, self.highest = min(self.lowest, min(values)), max(self.highest, max(values))
        if not self.has_fractions:
            self.counts.update(values)

    def add(self, values: Any) -> None:
        if values.size <= _FEW and values.dtype.kind in "iu":
            self.add_whole(values.reshape(-1).tolist())
            return
        if values.size == 1 and self.has_fractions and math.isfinite(value := values.item()):
            self.size += 1
            self.lowest, self.highest = min(self.lowest, value), max(self.highest, value)
            return
        self.is_partial |= values.size >= _MOST_VALUES
        values = values.reshape(-1)[:_MOST_VALUES]
        self.size += len(values)
        if values.dtype.kind == "f":
            values, total = values[np.isfinite(values)], len(values)
            self.non_finite += total - len(values)
            self.has_fractions = self.has_fractions or bool((values % 1).any())
        if len(values):
            self.lowest, self.highest = min(self.lowest, float(values.min())), max(self.highest, float(values.max()))
        if self.has_fractions:
            self.counts.clear()
        else:
            distinct, counts = np.unique(values, return_counts=True)
            self.counts.update(dict(zip(map(int, distinct.tolist()), counts.tolist(), strict=True)))


def arrays_in(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if len(key) > 2:
        return
    if is_tensor(value):
        if not value.requires_grad and value.layout == sys.modules["torch"].strided and not value.is_meta:
            host = value.reshape(-1)[:_MOST_VALUES].cpu()
            yield from arrays_in((host.float() if host.is_floating_point() else host).numpy(), key)
    elif isinstance(value, np.ndarray | np.number | int | float):
        if (array := np.asarray(value)).dtype.kind in "iufb":
            yield key, array
    elif is_a(value, "pandas", "Series") or is_a(value, "PIL.Image", "Image"):
        yield from arrays_in(np.asarray(value), key)
    elif is_a(value, "pandas", "DataFrame"):
        for name, series in value.iloc[:_MOST_VALUES, :_MOST_FIELDS].items():
            yield from arrays_in(series, (*key, name))
    elif is_a(value, "datasets", "Dataset"):
        yield from _arrow_arrays(value.with_format("arrow")[:_MOST_VALUES], key)
    elif isinstance(value, Mapping):
        if len(value) > 1 and all(type(item) is int for item in value.values()) and not key:
            yield key, np.array(list(value.values()))  # a table of ids
        for name in list(value) if len(value) <= _MOST_FIELDS else ():
            yield from arrays_in(value[name], (*key, name)) if isinstance(name, str) else ()
    elif _is_record(value):
        for position, part in enumerate(value):
            yield from arrays_in(part, (*key, position))
    elif isinstance(value, list | tuple) and value:
        yield from _row_arrays(value, key)
    elif is_a(value, "torch.utils.data", "TensorDataset"):
        yield from arrays_in(tuple(value.tensors), key)
    elif is_a(value, "torch.utils.data", "Dataset") and "targets" in getattr(value, "__dict__", ()):
        yield from arrays_in(value.targets, (*key, "targets"))


def _is_record(value: Any) -> bool:
    """A short tuple, or a list such as `[inputs, labels]` from a DataLoader or a split, holds fields and not rows."""
    if not isinstance(value, list | tuple) or len(value) > 8:
        return False
    kinds = {(part.ndim, str(getattr(part, "dtype", ""))) if hasattr(part, "ndim") else None for part in value}
    return isinstance(value, tuple) or (None not in kinds and len(kinds) > 1)


def _row_arrays(rows: list[Any] | tuple[Any, ...], key: Key) -> Iterator[tuple[Key, Any]]:
    if isinstance(rows[0], int | float | np.number):
        yield from arrays_in(np.asarray(rows[:_MOST_VALUES]), key)
        return
    parts: dict[Key, list[Any]] = {}
    room = _MOST_VALUES
    for row in rows:
        for inner, array in arrays_in(row, key):
            parts.setdefault(inner, []).append(array.reshape(-1))
            room -= array.size + _COST_OF_A_ROW
        if room < 0:
            raise OverflowError("too many rows to read")
        if not parts:
            break
    yield from ((inner, np.concatenate(arrays)) for inner, arrays in parts.items())


def _arrow_arrays(table: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    types = sys.modules["pyarrow"].types
    for name in table.column_names:
        column = table[name].combine_chunks()
        while types.is_list(column.type) or types.is_large_list(column.type):
            column = column.flatten()
        if types.is_integer(column.type) or types.is_floating(column.type):
            yield (*key, name), column.to_numpy(zero_copy_only=False)
