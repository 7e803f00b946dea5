"""Word what compute-sanitizer saw."""

from collections.abc import Iterator

from nbdiag.model.log import BadAccess
from nbdiag.model.place import Location
from nbdiag.model.text import Text, code, joined, tr, tr_plural

_ACTIONS = {"read": tr("read"), "write": tr("write"), "atomic": tr("atomic operation")}
_SPACES = {"global": tr("global memory"), "shared": tr("shared memory"), "local": tr("local memory")}


def describe_access(access: BadAccess, in_cell: Location | None = None) -> Text:
    return joined(_sentences(access, in_cell))


def _sentences(access: BadAccess, in_cell: Location | None) -> Iterator[Text]:
    yield tr(
        "compute-sanitizer saw an invalid {size}-byte {action} of {space}.",
        size=access.size,
        action=_ACTIONS.get(access.action, access.action),
        space=_SPACES.get(access.space, access.space),
    )
    if access.kernel:
        kernel = code(access.kernel.partition("(")[0][:120] or access.kernel[:120])
        yield tr("It happened in {kernel}.", kernel=kernel)
    if in_cell:
        yield tr("The code is in {place}: {source}", place=in_cell.where, source=code(in_cell.source.strip()))
    elif access.file:
        yield tr("The code is at {place}.", place=code(f"{access.file}:{access.line}"))
    if access.thread:
        yield tr("It was made by thread {thread} of block {block}.", thread=access.thread, block=access.block)
    distance, size = _bytes(access.distance or 0), _bytes(access.allocation or 0)
    if access.misaligned:
        yield tr("The address {address} is not a multiple of {size}.", address=access.address, size=access.size)
    elif access.side == "before":
        yield tr("It lies {distance} before the nearest allocation, of {size}.", distance=distance, size=size)
    elif access.side == "after":
        yield tr("It lies {distance} after the nearest allocation, of {size}.", distance=distance, size=size)
    elif access.side:
        yield tr("It lies inside an allocation of {size}.", size=size)


def _bytes(count: int) -> Text:
    return tr_plural("{count} byte", "{count} bytes", count)
