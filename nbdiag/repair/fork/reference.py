"""Take the machine out of the unedited program's way, so that it shows the numbers which it means.

An operand on the wrong device is moved, and one of the wrong dtype is cast where only one cast has a meaning. Where
memory runs short, what autograd saves is dropped. If the program needs more than that, there is no reference.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbdiag.usercode.safe_inspect import is_tensor

Conversion = Callable[[Any], Any]


class ReferenceRun:
    def __init__(self, torch: Any) -> None:
        self.moved_weights: set[int] = set()  # by address
        self._torch = torch

    def mend_operands(self) -> None:
        call = self._call

        class Mode(self._torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return call(function, args, kwargs or {})

        Mode().__enter__()

    def drop_graphs_when_full(self, gpu: int) -> None:
        cuda = self._torch.cuda
        used = cuda.memory_allocated(gpu)
        limit = used + (cuda.mem_get_info(gpu)[0] + cuda.memory_reserved(gpu) - used) // 3

        def pack(tensor: Any) -> Any:
            return tensor.detach() if cuda.memory_allocated(gpu) < limit else None

        def unpack(tensor: Any) -> Any:
            if tensor is None:
                raise MemoryError("the program needs a graph that does not fit")
            return tensor

        self._torch.autograd.graph.saved_tensors_hooks(pack, unpack).__enter__()

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name.endswith("_loss") and any(one.dtype == self._torch.float32 for one in _tensors((args, kwargs))):
            args, kwargs = _mapped((args, kwargs), _to_single)  # Else it would fail only in `backward()`.
        try:
            return function(*args, **kwargs)
        except (RuntimeError, TypeError, IndexError) as error:
            if name == "backward" or "out of memory" in str(error):
                raise
            for convert in self._conversions(name):
                converted = _mapped((args, kwargs), convert)
                pairs = list(zip(_tensors((args, kwargs)), _tensors(converted), strict=True))
                if all(old is new for old, new in pairs):
                    continue
                try:
                    result = function(*converted[0], **converted[1])
                except (RuntimeError, TypeError, IndexError):
                    continue
                self._settle([(old, new) for old, new in pairs if old is not new])
                return result
            raise

    def _conversions(self, name: str) -> Iterator[Conversion]:
        if name in ("numpy", "__array__"):
            yield lambda tensor: tensor.detach().cpu()
            return
        if name in ("__getitem__", "__setitem__"):  # As a cast, numbers that are 0 or 1 could be a mask or indices.
            yield _to_gpu
            return
        for cast in (lambda tensor: tensor, _to_single, _to_indices, _to_float, _to_mask):
            yield lambda tensor, cast=cast: cast(_to_gpu(tensor))  # type: ignore[misc]
            yield cast
        if "pack_padded" in name:
            yield lambda tensor: tensor.cpu() if tensor.dim() == 1 else tensor

    def _settle(self, converted: list[tuple[Any, Any]]) -> None:
        """An operation may write into an operand, as batch normalisation does into its statistics."""
        for old, new in converted:
            if old.requires_grad:
                self.moved_weights |= {id(old)} if old.is_leaf else set()
            elif old.dtype == new.dtype and old.is_contiguous() and not old.is_inference():
                old.data.copy_(new.detach())


def _to_gpu(tensor: Any) -> Any:
    return tensor.cuda()


def _to_single(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype == sys.modules["torch"].float64 else tensor


def _to_indices(tensor: Any) -> Any:
    is_whole = not (tensor.requires_grad or tensor.is_floating_point() and bool((tensor % 1).any()))  # noqa: RUF021
    return tensor.long() if is_whole and tensor.dtype != sys.modules["torch"].bool else tensor


def _to_float(tensor: Any) -> Any:
    """Bytes may be pixels that were meant to be scaled, and a half has two ways to meet a float."""
    has_one_meaning = tensor.dtype != sys.modules["torch"].uint8 and not tensor.is_floating_point()
    return tensor.float() if has_one_meaning else _to_single(tensor)


def _to_mask(tensor: Any) -> Any:
    is_binary = not tensor.requires_grad and bool(((tensor == 0) | (tensor == 1)).all())
    return tensor.bool() if is_binary else tensor


def _mapped(value: Any, convert: Conversion) -> Any:
    if is_tensor(value):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(part, convert) for part in value)
    return {key: _mapped(part, convert) for key, part in value.items()} if type(value) is dict else value


def _tensors(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(value, found.append)
    return found
