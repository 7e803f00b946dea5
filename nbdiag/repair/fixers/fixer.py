"""What a fixer is, and the registry, which finds those of every module in this package."""

import ast
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from nbdiag.child.channel import last_words
from nbdiag.model.repair import Family, Proposal
from nbdiag.model.text import Text
from nbdiag.repair import fixers
from nbdiag.repair.fork.run import ObservedRun
from nbdiag.usercode.edits import Replacement, edits_of

_MOST_EACH = 5


@dataclass(frozen=True)
class Candidate:
    """An edit in terms of syntax nodes. With no `changes`, it holds the words to show if no edit passes."""

    advice: Text | None
    origin: ast.expr | ast.stmt | None
    changes: Sequence[Replacement] = ()
    findings: Sequence[Text] = ()
    likely: bool = False  # Something that was seen speaks for this reading, so it is tried before the others.
    batch: int = 0  # as in `Proposal`
    cannot_hide: bool = False


@dataclass(frozen=True)
class Fixer:
    name: str
    families: tuple[Family, ...]
    rank: int
    reading: str
    settles: bool
    given: Callable[[ObservedRun], Any]
    propose: Callable[[Any], Iterator[Candidate]]


_FIXERS: dict[str, Fixer] = {}
Proposer = TypeVar("Proposer", bound=Callable[[Any], Iterator[Candidate]])


def fixer(
    *families: Family,
    rank: int,
    given: Callable[[ObservedRun], Any] = lambda run: run,
    reading: str = "",
    settles: bool = False,
) -> Callable[[Proposer], Proposer]:
    """Register a function under its own name. The lowest `rank` is tried first.

    It is called with what `given` makes of the run, unless that is None. Fixers of one `reading` are ways to write the
    same choice. One that `settles` has seen what is wrong, and if it proposes anything, only such fixers are heard.
    """

    def register(propose: Proposer) -> Proposer:
        name = propose.__name__.replace("_", "-")
        _FIXERS[name] = Fixer(name, families, rank, reading or name, settles, given, propose)
        return propose

    return register


@functools.cache
def all_fixers() -> Mapping[str, Fixer]:
    for module in pkgutil.walk_packages(fixers.__path__, f"{fixers.__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(_FIXERS.items(), key=lambda entry: entry[1].rank))


def proposals_for(run: ObservedRun, family: Family) -> tuple[tuple[Proposal, ...], str]:
    """The likeliest first. Also the error of a fixer that raised one, which costs the others nothing."""
    found: list[tuple[Fixer, bool, Proposal]] = []
    trouble = ""
    for each in all_fixers().values():
        try:
            found += [(each, *one) for one in _proposals_of(each, run)] if family in each.families else []
        except Exception as error:  # noqa: BLE001 - it is reported, and the other fixers are still heard
            trouble = trouble or f"{each.name}: {last_words(error)}"
    heard = [entry for entry in found if entry[0].settles] or found
    distinct: dict[object, Proposal] = {}
    for _, _, proposal in sorted(heard, key=lambda entry: not entry[1]):
        distinct.setdefault(proposal.edits or proposal.fixer, proposal)
    return tuple(distinct.values()), trouble


def _proposals_of(each: Fixer, run: ObservedRun) -> list[tuple[bool, Proposal]]:
    if (given := each.given(run)) is None:
        return []
    found: dict[object, tuple[bool, Proposal]] = {}
    for one in each.propose(given):
        with suppress(ValueError, SyntaxError):  # Its changes overlap, or give no Python.
            edits = edits_of(one.changes)
            origin = run.document(one.origin).location(one.origin) if one.origin else None
            details = tuple(one.findings), each.name, each.reading, one.batch, one.cannot_hide
            if edits or not one.changes:
                found.setdefault(edits, (one.likely, Proposal(one.advice, origin, edits, *details)))
        if len(found) == _MOST_EACH:
            break
    return list(found.values())
