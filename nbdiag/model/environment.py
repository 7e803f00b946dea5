"""The machine's driver, cards and libraries."""

from dataclasses import dataclass
from typing import Literal

Flaw = Literal["", "dangling", "archive", "not-a-library", "truncated", "wrong-name", "wrong-version"]


@dataclass(frozen=True)
class GpuProcess:
    """A process that holds memory on a card. `size` is None where the driver does not tell."""

    pid: int
    size: int | None = None
    command: str = ""
    relation: Literal["self", "child", "kernel", "other", "unseen"] = "other"  # `unseen` is outside this container
    notebook: str = ""  # the file whose kernel it is, where its server says so


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int] | None = None
    total: int | None = None
    used: int | None = None
    uuid: str = ""
    exclusive: bool = False
    processes: tuple[GpuProcess, ...] = ()


@dataclass(frozen=True)
class Driver:
    """`state` is `mismatched` where the driver's libraries were upgraded and its kernel module was not."""

    state: Literal["ok", "absent", "not-loaded", "mismatched", "unknown"] = "unknown"
    version: str = ""
    cuda: tuple[int, int] | None = None  # the newest CUDA that it runs
    cards: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class TorchBuild:
    """The installed torch. `cuda` is None for a build without CUDA, and `architectures` empty where not known."""

    version: str
    cuda: tuple[int, int] | None = None
    rocm: bool = False
    architectures: tuple[str, ...] = ()
    started: bool = False  # this process has started CUDA
    device_count: int | None = None  # known once it has
    replaced_by: str = ""  # the version now on disk, where it is not the one that was imported


@dataclass(frozen=True)
class LibraryFile:
    """A cuDNN or cuBLAS file that is loaded, or that the loader would find first under its name."""

    path: str
    target: str = ""  # where it leads, if it is a link
    soname: str = ""
    flaw: Flaw = ""
    loaded: bool = False
    origin: Literal["LD_LIBRARY_PATH", "package", "system"] = "system"
    mend: str = ""  # for a flawed link, a sound file beside it that it could lead to
    shadows: str = ""  # a Python package's own, different file of this name, which comes later in the search


@dataclass(frozen=True)
class Environment:
    python: str = ""
    system: str = ""
    host: Literal["colab", "kaggle", "container", "wsl", "cluster", ""] = ""
    driver: Driver = Driver()
    torch: TorchBuild | None = None
    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    libraries: tuple[LibraryFile, ...] = ()
    numbering: tuple[int, ...] = ()  # the index of `cuda:0`'s card and so on, where CUDA itself was asked

    @property
    def visible_cards(self) -> tuple[Gpu, ...]:
        """The cards in CUDA's order. It stops reading `visible` at the first entry that names none."""
        cards = self.driver.cards
        if self.numbering:
            return tuple(card for index in self.numbering for card in cards if card.index == index)
        if self.visible is None or self.visible.startswith("MIG-"):
            return cards
        chosen = []
        for entry in map(str.strip, self.visible.split(",")):
            by_uuid = entry.startswith("GPU-")
            named = [card for card in cards if entry == str(card.index) or (by_uuid and card.uuid.startswith(entry))]
            if not named:
                break
            chosen.append(named[0])
        return tuple(chosen)

    @property
    def gpu_count(self) -> int | None:
        """How many GPUs CUDA offers this process, where that is known."""
        if self.torch and self.torch.device_count is not None:
            return self.torch.device_count
        return len(self.visible_cards) if self.driver.state == "ok" else None
