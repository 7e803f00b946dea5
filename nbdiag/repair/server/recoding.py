"""What an edit makes of each label or id. Both replays draw the same batches, so their values can be paired."""

from collections import defaultdict
from dataclasses import dataclass, field

from nbdiag.model.repair import Batch, Fed, Measurements

Value = int | None  # None is what a loss ignores


@dataclass
class Recoding:
    """For the losses or tables of one width."""

    became: dict[Value, set[Value]] = field(default_factory=lambda: defaultdict(set))
    is_paired: bool = True  # False where rows were drawn anew, dropped or cut, so that nothing can be told
    new_limit: int = 0

    @property
    def changes(self) -> dict[Value, set[Value]]:
        return {old: new for old, new in self.became.items() if new != {old}} if self.is_paired else {}

    def merged(self) -> dict[int, list[int]]:
        """The new values that stand for several old ones, with those."""
        sources = defaultdict(list)
        for old, news in self.became.items():
            for new in news:
                if old is not None and new is not None:
                    sources[new].append(old)
        return {new: sorted(olds) for new, olds in sources.items() if len(olds) > 1}


def recodings(before: Measurements, after: Measurements, op: str) -> dict[int, Recoding]:
    """By the width that the operator's loss or table had before the edit."""
    pairs = defaultdict(list)
    for old, new in zip(_batches(before, op), _batches(after, op), strict=False):
        pairs[old.limit].append((old, new))
    return {limit: _recoding(paired) for limit, paired in pairs.items()}


def fed_to(measured: Measurements, op: str, limit: int) -> Fed | None:
    return next((fed for fed in measured.fed if (fed.op, fed.limit) == (op, limit)), None)


def _batches(measured: Measurements, op: str) -> list[Batch]:
    return [batch for batch in measured.batches if batch.op == op]


def _recoding(pairs: list[tuple[Batch, Batch]]) -> Recoding:
    recoding, kept = Recoding(new_limit=pairs[0][1].limit), set[Value]()
    for old, new in pairs:
        if old.values == new.values:
            kept.update(old.values)
            continue
        links = set(zip(old.values, new.values, strict=False))
        recoding.is_paired &= len(old.values) == len(new.values) and len(links) == len(set(old.values))
        for old_value, new_value in links:
            recoding.became[old_value].add(new_value)
    # Batches that stayed as they were may be of a split that was numbered rightly. It then has values of its own.
    is_shifted = len(recoding.changes) > 1
    if not is_shifted or kept <= recoding.became.keys():
        for value in kept:
            recoding.became[value].add(value)
    return recoding
