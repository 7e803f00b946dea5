"""Properties of the edited program and of the watched text."""

import ast
import builtins
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbdiag.model.cell import Cell
from nbdiag.model.place import Edit, applied
from nbdiag.repair.fork.instrument import RECORD, instrumented
from nbdiag.repair.program import Program
from nbdiag.repair.server.repeats import repeats
from nbdiag.usercode import files
from nbdiag.usercode.document import Document

LINES = st.lists(st.sampled_from(["a = 1", "b = 2", "", "    c()", "# 注"]), min_size=1, max_size=8)
EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "2", "'é'.count('é')"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *("{} + {}", "-{}*{}", "max({},\n {})", "[{}, {}][1]", "({} if{}else 0)"),
                *("sum(n for n in({},{}))", "(lambda n={}: n)({})", "len([*[{}], {}][1:])", "{{'k': {}, 1: {}}}['k']"),
            ]
        ),
        inner.map("({})".format),
        inner.map("({})".format),
    ),
    max_leaves=6,
)


@given(LINES, LINES)
def test_the_edits_of_a_program_turn_its_text_into_the_edited_one_and_do_not_overlap(old, new):
    old, new = "\n".join(old), "\n".join(new)
    edits = Program((Cell(1, old),), {1: new}).edits()
    assert applied(old, edits) == new
    assert all(first.line + first.old.count("\n") < second.line for first, second in itertools.pairwise(edits))


@given(EXPRESSIONS)
def test_watching_changes_no_value_and_no_line_number(expression):
    text = f"a, b = 3, 5\nresult = ({expression})\nlast = result"
    watched = instrumented(Document(text), lambda _: 0)
    plain, recorded = {}, {"__builtins__": {**vars(builtins), RECORD: lambda _, value: value}}
    exec(text, plain)
    exec(watched, recorded)
    assert recorded["last"] == plain["last"] and RECORD in watched
    assert [node.lineno for node in ast.parse(watched).body] == [node.lineno for node in ast.parse(text).body]


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "utf-8-sig"]), st.booleans(), st.integers(1, 3))
def test_an_edited_file_keeps_its_line_ends_and_its_mark(end, encoding, is_ended, line):
    def saved(lines):
        return (end.join(lines) + end * is_ended).encode(encoding)

    lines = ["x = '一'", "y = 2\x0c", "z = 3"]
    edit = Edit(None, "f.py", line, lines[line - 1], "p = 1\nq = '二'")
    assert files.edited(saved(lines), [edit]) == saved([*lines[: line - 1], "p = 1", "q = '二'", *lines[line:]])


def test_an_edit_of_a_written_file_goes_to_the_cell_that_writes_it(tmp_path):
    (tmp_path / "m.py").write_text("a = 1\nb = 2\n")
    program = Program((Cell(4, "%%writefile m.py\na = 1\nb = 2"),))
    edited = program.with_edits([Edit(None, str(tmp_path / "m.py"), 2, "b = 2", "b = 3")])
    assert edited.edits() == (Edit(4, None, 3, "b = 2", "b = 3"),)


@pytest.mark.parametrize(
    ("sources", "counts"),
    [
        (["y = load()", "y = y - 1", "y = y - 1"], [(2, 3)]),
        (["df = load()", "df['y'] -= 1", "df.head()", "df['y'] -= 1"], [(2, 4)]),
        (["y = load()", "y.sub_(1)", "y.sub_(1)", "y.sub_(1)"], [(2, 3, 4)]),
        (["y = load()", "y = y - 1", "y = load()", "y = y - 1"], []),
        (["y = load()\ny -= 1", "y = load()\ny -= 1"], []),
        (["model = Net()", "class Net: pass", "model = Net()"], []),
    ],
)
def test_a_repeat_is_a_cell_that_changed_what_its_earlier_run_had_left(sources, counts):
    cells = [Cell(count, source, "ok") for count, source in enumerate([*sources, "train()"], 1)]
    assert [repeat.counts for repeat in repeats(cells)] == counts
