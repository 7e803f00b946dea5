"""Find the largest batch that fits: measure the peak at small sizes, solve for the card, and try that size."""

import math
from dataclasses import replace

from nbdiag.model.repair import BATCH, PARTS, Proposal, ReplayResult
from nbdiag.model.text import Text
from nbdiag.repair import room
from nbdiag.repair.program import Program
from nbdiag.repair.server.replays import Replays

USABLE = 0.85  # of the card. The allocator loses the rest to rounding and to gaps between blocks.
_NEAR_ENOUGH = 0.8  # of the largest size
_MOST_TRIALS = 4


class BatchSearch:
    """Where a size has no room beside the kernel, it runs on the CPU, and the bytes of its tensors are counted."""

    def __init__(self, replay: Replays, program: Program, proposal: Proposal, cpu: bool) -> None:
        assert replay.goal.memory is not None
        self._replay, self._program, self._proposal = replay, program, proposal
        self._capacity = USABLE * room.capacity(replay.goal.memory)
        self._beside = 0 if cpu else USABLE * room.beside_kernel(replay.goal.memory, replay.goal.gpu_free)
        self._peaks: dict[int, int] = {}

    def largest(self, before: ReplayResult) -> tuple[Proposal, ReplayResult] | None:
        """The proposal with its size, and that size's trial. This may have failed further on."""
        batch = self._proposal.batch
        small = max(1 if batch <= 4 else 2, batch // 32)  # Batch normalisation needs two samples.
        if batch > 2 and not (self._measure(small) and self._measure(2 * small)):
            return None
        best, below = None, batch
        for _ in range(_MOST_TRIALS):
            size, cpu = self._next(below)
            if size < 1 or (best and best[0] >= _NEAR_ENOUGH * size):
                break
            sized = self._sized(size)
            after = self._replay(self._program.with_edits(sized.edits), cpu, failed_after=before.steps)
            if after.went_well:
                self._peaks[size] = after.measured.peak
            if after.went_well and (not cpu or after.measured.peak <= self._capacity):
                best = size, sized, after
            elif after.error and has_got_further(before, after) and after.error.callers != _callers(before):
                return sized, after
            elif not cpu and self._measure(size, cpu=True) and self._peaks[size] > self._beside:
                # At small sizes the weights made the peak, so the line was too flat. This size gives its true slope.
                below = size + 1
            else:
                below = size if after.went_well else math.ceil(_NEAR_ENOUGH * size)
        return best[1:] if best else None

    def _measure(self, size: int, cpu: bool = False) -> bool:
        # Without accumulation, so that the optimizer takes its state within the few batches that run.
        program = self._program.with_edits(self._sized(size, parts=1).edits)
        cpu = cpu or not self._beside
        result = self._replay(program, cpu, purpose="peak", records=False)
        if not cpu and (result.ending == "unable" or (result.error and result.error.family == "memory")):
            result = self._replay(program, True, purpose="peak", records=False)
        if result.went_well:
            self._peaks[size] = result.measured.peak
        return result.went_well

    def _next(self, below: int) -> tuple[int, bool]:
        """The size to try, and whether on the CPU."""
        size, beside = (min(self._solved(bytes_), below - 1) for bytes_ in (self._capacity, self._beside))
        cpu = beside < max(1, _NEAR_ENOUGH * size) if self._beside else True
        size = size if cpu else beside
        size = self._proposal.batch // 2 if size == self._proposal.batch - 1 and size > 4 else size
        if any(PARTS in edit.new for edit in self._proposal.edits) and size > 0:
            return max(part for part in range(1, size + 1) if not self._proposal.batch % part), cpu
        return size - size % 8 if size >= 64 else size, cpu

    def _solved(self, limit: float) -> int:
        """By the line through the peaks on either side of the limit, or else through the two nearest to it."""
        if len(self._peaks) < 2:
            return 1
        fitting = [one for one in self._peaks.items() if one[1] <= limit]
        exceeding = [one for one in self._peaks.items() if one[1] > limit]
        if fitting and exceeding:
            (small, low), (large, high) = sorted([max(fitting), min(exceeding)])
        else:
            (small, low), (large, high) = sorted(sorted(self._peaks.items(), key=lambda one: abs(one[1] - limit))[:2])
        if high <= low:  # The weights and their gradients make the peak as yet.
            return 4 * large if high <= limit else 0
        return min(16 * large, math.floor(large + (limit - high) * (large - small) / (high - low)))

    def _sized(self, size: int, parts: int | None = None) -> Proposal:
        def filled(text: str) -> str:
            return text.replace(BATCH, str(size)).replace(PARTS, str(parts or math.ceil(proposal.batch / size)))

        proposal = self._proposal
        edits = tuple(replace(edit, new=filled(edit.new)) for edit in proposal.edits)
        advice = proposal.advice and Text(filled(proposal.advice["en"]), filled(proposal.advice["zh"]))
        return replace(proposal, edits=edits, advice=advice, batch=0)


def has_got_further(before: ReplayResult, after: ReplayResult) -> bool:
    return bool(before.error and after.error and after.error.position > before.error.position)


def _callers(result: ReplayResult) -> object:
    return result.error and result.error.callers
