"""What the kernel's measurements of the GPU's memory say about edits and their trials. All sizes are bytes."""

from nbdiag.model.memory import Holder, Memory


def capacity(memory: Memory) -> int:
    """What the notebook's tensors can have, with no trial beside it."""
    return min(memory.allowed or memory.total, memory.total - memory.overhead - memory.elsewhere)


def beside_kernel(memory: Memory, gpu_free: int | None) -> int:
    """What a trial's tensors can have. It needs a CUDA context of its own, and gets none of the kernel's cache."""
    return (memory.free + memory.cache if gpu_free is None else gpu_free) - memory.overhead


def has_room(memory: Memory, gpu_free: int | None) -> bool:
    """Whether a second copy of the model and the data fits, with a part of a step's activations."""
    lasting = sum(one.size for one in memory.holders if not (one.is_activations or one.accumulator))
    return beside_kernel(memory, gpu_free) - lasting > (memory.total - lasting) // 16


def idle(memory: Memory) -> int:
    return sum(one.size for one in memory.holders if (one.idle or one.orphaned) and not one.is_activations)


def for_a_step(memory: Memory) -> int:
    """What the step that failed could have."""
    return _held_by_step(memory) + memory.free + memory.cache


def overrun(memory: Memory) -> float:
    """How many times its room the step had asked for when it failed."""
    return (_held_by_step(memory) + (memory.requested or 0)) / max(1, for_a_step(memory))


def growing(memory: Memory) -> list[Holder]:
    return [one for one in memory.holders if one.accumulator and 10 * one.size >= memory.total]


def is_held_by_others(memory: Memory) -> bool:
    """Whether a lighter step would only hide what was left behind, or what IPython or another process holds."""
    by_ipython = sum(one.size for one in memory.holders if one.kind in ("output", "error") and not one.idle)
    return idle(memory) + by_ipython + memory.elsewhere > max(for_a_step(memory), memory.total // 4)


def fits_in_half_precision(memory: Memory) -> bool:
    work = memory.work
    is_loading = work.phase in ("placing", "loading")
    return is_loading and work.full_precision and 0 < work.model_size < 1.8 * (capacity(memory) - idle(memory))


def may_be_mended(memory: Memory, failed_cell: str) -> bool:
    """False where no edit could make room, so that no time goes into trials."""
    work = memory.work
    if growing(memory):
        return True
    if work.phase in ("placing", "loading"):
        return fits_in_half_precision(memory) and "pipeline" in failed_cell
    lacks_room_for_gradients = work.purpose == "training" and work.phase == "backward"
    lacks_room_for_gradients &= 2 * work.model_size > capacity(memory)
    return not (work.phase == "optimizer" or lacks_room_for_gradients or is_held_by_others(memory))


def _held_by_step(memory: Memory) -> int:
    return memory.released + sum(one.size for one in memory.holders if one.is_activations)
