"""What the recorder adds up in a hot loop is what the loop really made."""

import ast
import builtins
import math
import random
from collections import Counter

import pytest
import torch  # noqa: F401 - a watched replay always has it

from nbdiag.repair.fork.instrument import RECORD
from nbdiag.repair.fork.recorder import RunRecorder
from nbdiag.usercode.document import Document


def recorded(values, monkeypatch):
    monkeypatch.setattr(builtins, RECORD, None, raising=False)
    recorder = RunRecorder(reads_values=True)
    exec(recorder.instrument(Document("for value in values:\n    value", 1)), {"values": iter(values)})
    recorder.stop()
    return next(seen for node, seen in recorder.seen.items() if ast.unparse(node) == "value")


@pytest.mark.parametrize("length", [1, 64, 65, 1024, 3000])
def test_every_whole_number_is_counted(length, monkeypatch):
    draw = random.Random(length)
    labels = [*(draw.randrange(10) for _ in range(length - 1)), -1]
    seen = recorded(labels, monkeypatch)
    assert seen.columns[()].counts == Counter(labels)
    assert (seen.value, seen.columns[()].lowest, seen.columns[()].size) == (-1, -1, length)


def test_fractions_and_gaps_among_whole_numbers_are_seen(monkeypatch):
    column = recorded([*range(200), 0.5, math.nan, 900.5, *range(200), -2.5], monkeypatch).columns[()]
    assert (column.size, column.non_finite, column.lowest, column.highest) == (404, 1, -2.5, 900.5)
    assert column.has_fractions and not column.counts
