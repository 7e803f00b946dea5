from hypothesis import given
from hypothesis import strategies as st

import nbdiag
from nbdiag.notebook.capture.assert_folding import AssertFolder


def line(thread, condition="t < n"):
    return f"Loss.cu:250: kernel: block: [0,0,0], thread: [{thread},0,0] Assertion `{condition}` failed.\n".encode()


def folded(*pieces):
    folder = AssertFolder()
    return b"".join(map(folder.fold, pieces)) + folder.release()


def test_each_assert_becomes_one_line_wherever_a_later_read_ends():
    rest = line(1, "i < size") + line(2) + line(3) + b"done\n" + line(4)
    expected = line(0)[:-1] + b" [x3]\n" + line(1, "i < size") + b"done\n" + line(4)
    assert {folded(line(0) + rest[:cut], rest[cut:]) for cut in range(len(rest))} == {expected}


@given(st.lists(st.binary(max_size=9) | st.sampled_from([b"\n", b"\r", b"] Assertion `x` failed.\n"])))
def test_other_output_passes_at_once_and_unchanged(pieces):
    assert list(map(AssertFolder().fold, pieces)) == pieces


def test_a_folded_line_in_a_saved_output_still_tells_the_cause():
    text = folded(*(line(thread, "t >= 0 && t < n_classes") for thread in range(3))).decode()
    assert "[x3]" in text and nbdiag.explain(text).cause == "label-out-of-range"


def test_a_progress_bar_does_not_wait_behind_an_assert():
    assert AssertFolder().fold(line(0) + b"\r 50%") == line(0) + b"\r 50%"
