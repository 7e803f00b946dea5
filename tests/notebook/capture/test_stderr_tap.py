import psutil
import pytest

from tests.notebook.cells import LATE

ASSERT = "a/Loss.cu:250: nll_loss_kernel: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.\n"


def relays(tmp_path):
    """Found by the record that each is told to write, which lies under the test's folder."""
    return [
        each
        for each in psutil.process_iter(["cmdline"])
        if str(tmp_path / "state") in "".join(each.info["cmdline"] or [])
    ]


@pytest.mark.parametrize("capture", [True, False])
def test_text_on_fd_2_is_evidence_and_still_reaches_the_cell(start_kernel, capture):
    kernel = start_kernel(arguments=[f"--IPKernelApp.capture_fd_output={capture}", "--NbDiag.auto_rerun=False"])
    cell = f"import os, time; os.write(2, {ASSERT.encode() * 3!r}); time.sleep(0.5)\n"
    result = kernel.run(cell + "raise RuntimeError('CUDA error: device-side assert triggered')")
    assert kernel.answer()["cause"] == "label-out-of-range"
    assert result.text == (f"{ASSERT[:-1]} [x3]\n" if capture else "")
    assert "(3 times)" in result.words


def test_text_is_heard_however_soon_after_it_the_tap_is_asked(run_script):
    done = run_script("""
        import os, pathlib, time
        from nbdiag.notebook.capture.stderr_tap import Tap
        tap = Tap(pathlib.Path("none", "ending"))
        for turn in range(2000):
            text = f"{turn};" * (turn % 3)
            os.write(2, text.encode())
            time.sleep(turn % 7 / 100_000)
            assert tap.take() == text
    """)
    assert done.returncode == 0, done.stderr[-500:]


def test_a_flood_written_with_the_gil_held_does_not_hang(start_kernel):
    kernel = start_kernel(arguments=["--IPKernelApp.capture_fd_output=False"])
    flood = (
        "import ctypes; text = b'x' * 999 + b'\\n'\nsum(ctypes.PyDLL(None).write(2, text, 1000) for _ in range(20_000))"
    )
    assert kernel.ok(flood, limit=60).value == "20000000"


def test_fd_2_recovers_when_the_relay_is_killed(kernel, tmp_path):
    (relay,) = relays(tmp_path)
    relay.kill()
    kernel.ok("pass")
    assert "back" in kernel.ok("import os, time; os.write(2, b'back\\n'); time.sleep(0.5)").text
    kernel.run(LATE)
    assert kernel.answer()["cause"] == "illegal-memory-access"


def test_the_relay_survives_an_interrupt_and_ends_with_nbdiag(kernel, tmp_path):
    (relay,) = relays(tmp_path)
    kernel.run("import time; print('go', flush=True); time.sleep(60)", interrupt_when=lambda result: result.text)
    assert relays(tmp_path) == [relay]
    kernel.ok("%unload_ext nbdiag")
    psutil.wait_procs([relay], timeout=3)
    assert not relays(tmp_path)


def test_a_process_started_before_unloading_can_still_write(kernel):
    kernel.ok("import subprocess; late = subprocess.Popen('read x; echo still here >&2', shell=True, stdin=-1)")
    kernel.ok("%unload_ext nbdiag")
    result = kernel.ok("late.communicate(b'\\n'); import time; time.sleep(0.5); late.returncode")
    assert result.value == "0" and "still here" in result.text
