"""Have a DataLoader fetch in this process, where its batches can be watched or passed over."""

import functools
from collections.abc import Callable
from typing import Any


def without_workers(iterate: Callable[[Any], Any], spared: type | tuple[()] = ()) -> Callable[[Any], Any]:
    """Wraps `DataLoader.__iter__`. A data set of the `spared` class keeps its workers."""

    @functools.wraps(iterate)
    def call(loader: Any) -> Any:
        settings = loader.num_workers, loader.timeout
        if not isinstance(loader.dataset, spared):
            loader.num_workers = loader.timeout = 0
        try:
            return iterate(loader)
        finally:
            loader.num_workers, loader.timeout = settings

    return call
