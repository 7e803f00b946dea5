"""Protection in the kernel: it starts by itself after `protect_after` seconds of training, and never stops a cell."""

from __future__ import annotations

import functools
import time
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType
from typing import TYPE_CHECKING, Any

from nbdiag.boundary import say
from nbdiag.formatting import size
from nbdiag.model.cell import Bookmark, Cell, Training
from nbdiag.model.failure import Divergence
from nbdiag.model.text import Text, code, joined, tr
from nbdiag.notebook.capture.crash_record import digest, notebook_of
from nbdiag.notebook.capture.randomness import cuda_states, host_states
from nbdiag.patches import Patches
from nbdiag.probes.cuda_context import is_dead
from nbdiag.protection import folders
from nbdiag.protection.steps import StepCount, StepCounter, weights_in

if TYPE_CHECKING:
    from nbdiag.notebook.session import Session
    from nbdiag.protection.copy_file import TrainingCopy
    from nbdiag.protection.divergence import DivergenceWatch
    from nbdiag.protection.keeper import Keeper

_LONGEST_ROUND = 100  # steps of other optimizers, after which the lead is taken to have finished


class Protection:
    def __init__(self, session: Session, patches: Patches) -> None:
        self.session, self.counter = session, StepCounter(self._before_step)
        self.notebook = digest(notebook_of(session.shell))
        self.inherited: list[Cell] = []  # of a kernel that left only its copy: they built what was recovered
        self._after: float | None = None  # the setting, as it was when the cell began
        self._lead: weakref.ref[Any] | None = None  # the cell's first optimizer, with whose step a round begins
        self._last: StepCount | None = None
        self._lead_stepped = 0
        self._complained = False
        self.divergence: Divergence | None = None  # of the cell that has just ended
        self.can_roll_back = False  # the last cell that trained diverged, and the copy holds those weights
        self.seconds_until_noticed = 0.0
        self._watch: DivergenceWatch | None = None
        self._places: set[tuple[CodeType, int]] = set()
        # The gradients of the newest good look may be spoilt already, so a rerun lands at the look before it.
        self._good_looks: list[Bookmark] = []
        self._copied_at: list[Bookmark] = []
        self._began = self._first_step = self._last_step = 0.0
        patches.on_import("torch", lambda torch: patches.also_undo(self.counter.install(torch)))

    @functools.cached_property
    def keeper(self) -> Keeper:
        from nbdiag.protection.keeper import Keeper  # Only a kernel that trains needs it.

        journal = self.session.journal
        cells = lambda: [*self.inherited, *journal.cells, *filter(None, [journal.running])]  # noqa: E731
        return Keeper(self.counter, self.session.shell.user_ns, cells, self.notebook)

    @property
    def copy(self) -> TrainingCopy | None:
        return self.keeper.copy if "keeper" in vars(self) else None

    @property
    def is_on(self) -> bool:
        return self._after is not None and self.counter.seconds > self._after

    def begin_cell(self) -> None:
        self._after, self._lead, self._last = self.session.settings.protect_after, None, None
        self.divergence, self._watch, self._places, self._began = None, None, set(), time.monotonic()
        self._good_looks, self._copied_at = [], []
        self.counter.begin_cell()

    def end_cell(self) -> None:
        steps = self.counter.end_cell()
        if self._watch is not None:
            with self._harmlessly():
                self._note_training(self._watch, steps)
        if self._last is not None and self.is_on and self.keeper.is_due_after_cell():
            with self._harmlessly():
                self.keeper.make_copy(self._last.steps, ends_cell=True)

    def resume(self, names: list[str], step: int, seconds: float) -> bool:
        """Protect what has been recovered: the cell that failed is often run again. Returns whether it is copied."""
        from nbdiag.protection.contents import named_objects, weights_by_key
        from nbdiag.usercode.safe_inspect import is_a, is_module

        objects = named_objects(self.session.shell.user_ns)
        recovered = [objects[name] for name in names if name in objects]
        self.counter.resume([value for value in recovered if is_a(value, "torch.optim", "Optimizer")], step, seconds)
        self._after = self.session.settings.protect_after
        with self._harmlessly():
            for model in filter(is_module, recovered):
                self.keeper.note_trained(weights_by_key(model).values())
            self.keeper.make_copy(step, ends_cell=True)
        return self.copy is not None

    def close(self) -> None:
        """The copy outlives a dead context, since the user may be restarting by hand in order to recover."""
        if "keeper" in vars(self) and self.keeper.folder and not self.session.context.ask():
            folders.remove(self.keeper.folder)

    def status(self) -> Text:
        if self._after is None:
            return tr("Protection is off.")
        if not self.is_on:
            return tr(
                "Protection starts after {after:g} s of training; there have been {seconds:.0f} s.",
                after=self._after,
                seconds=self.counter.seconds,
            )
        if (copy := self.copy) is None:
            return tr("Protection is on, and has made no copy yet.")
        return tr(
            "Protection is on. The last copy is of step {step:,}: {size}, in {folder}.",
            step=copy.step,
            size=size(copy.size),
            folder=code(copy.path.parent),
        )

    def _before_step(self, optimizer: Any, count: StepCount) -> None:
        if self._after is None:
            return
        self._last_step = now = time.monotonic()
        if count.steps == count.before_cell:
            with self._harmlessly():
                self._first_of(optimizer)
        if self._watch is not None and now >= self._watch.due:
            with self._harmlessly():
                self._note_place()
                self._look(self._watch, self.counter.steps_in_cell - 1)
                if self._watch.finite_after == self.counter.steps_in_cell - 1:
                    self._good_looks = [*self._good_looks[-1:], self._bookmark()]
        if (
            self._lead is None
            or self._lead() is None
            or self.counter.steps_in_cell - self._lead_stepped > _LONGEST_ROUND
        ):
            self._lead = weakref.ref(optimizer)
        if self._lead() is optimizer:
            self._last, self._lead_stepped = count, self.counter.steps_in_cell
            if self.is_on and self.keeper.is_due_in_cell(self._after):
                with self._harmlessly():
                    if self.keeper.make_copy(count.steps, ends_cell=False):
                        self._copied_at = [self._bookmark()]

    def _bookmark(self) -> Bookmark:
        return Bookmark(self.counter.steps_in_cell, self._last_step - self._first_step, host_states() | cuda_states())

    def _first_of(self, optimizer: Any) -> None:
        from nbdiag.protection.divergence import DivergenceWatch

        self.keeper.note_trained(weights_in(optimizer))
        self._note_place()
        if self._watch is None:
            self._watch, self._first_step, self.can_roll_back = DivergenceWatch(), self._last_step, False

    def _note_place(self) -> None:
        """It reads no frame's locals, which would keep the tensors in them alive."""
        for frame, line in traceback.walk_stack(None):
            if frame.f_globals is self.session.shell.user_ns and frame.f_code.co_name.startswith(("<module", "<cell")):
                self._places.add((frame.f_code, line))

    def _look(self, watch: DivergenceWatch, steps: int) -> None:
        was_finite = watch.noticed_after is None
        watch.look([optimizer for optimizer, _ in self.counter.stepped_in_cell()], steps)
        if was_finite:
            self.seconds_until_noticed = time.monotonic() - self._began

    def _note_training(self, watch: DivergenceWatch, steps: int) -> None:
        from nbdiag.protection.contents import storage_id
        from nbdiag.usercode.locations import Places

        journal = self.session.journal
        located = (Places(lambda: journal.cells[-1:])(*place) for place in self._places)
        training = Training(frozenset(place.line for place in located if place), self._last_step - self._first_step)
        marked = replace(training, last_step=steps, bookmarks=(*self._good_looks[:1], *self._copied_at))
        journal.amend(-1, training=training if journal.cells[-1].outcome == "ok" else marked)
        if self.counter.stepped_in_cell():  # Otherwise the optimizer was a function's own, and the last look stands.
            self._look(watch, steps)
        if watch.noticed_after is not None and not is_dead():
            copy, weights = self.copy, weights_in(watch.optimizer) if watch.optimizer else []
            self.can_roll_back = copy is not None and (
                any(storage_id(weight) in copy.storages for weight in weights)
                # Lightning has by now moved the model to the CPU, and so to other storages.
                or any(owner() is watch.optimizer for owner in copy.owners.values() if weights)
            )
            self.divergence = Divergence(
                watch.finite_after, watch.noticed_after, copy.step if copy and self.can_roll_back else None
            )
            journal.amend(
                -1, training=replace(marked, diverged_after=watch.finite_after, last_step=watch.noticed_after)
            )

    @contextmanager
    def _harmlessly(self) -> Iterator[None]:
        """Unlike `boundary`, it lets an interrupt through: that is meant for the training."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - this is inside the user's call of `step`
            if not self._complained and not is_dead():  # The user's next GPU call reports a fault.
                self._complained = True
                say(_complaint(error)[self.session.language].replace("`", ""))


def _complaint(error: Exception) -> Text:
    from nbdiag.protection.keeper import DiskFullError

    reason = tr("The weights could not be copied: {error}.", error=str(error).partition("\n")[0][:200])
    if isinstance(error, DiskFullError):
        reason = tr(
            "A copy of the weights needs {size}, and {folder} has no room for it.",
            size=size(error.args[0]),
            folder=code(folders.root()),
        )
    return joined([reason, tr("Training goes on without a new copy.")])
