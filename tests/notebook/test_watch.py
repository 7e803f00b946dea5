"""Turning the checks on and off in a kernel, beside the user's own threads, and what their error looks like."""

import re
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.forked]

IN_DISPATCHER = "torch._C._dispatch_has_kernel_for_dispatch_key('aten::index.Tensor', 'BackendSelect')"
BAD_INDEX = "torch.ones(3).cuda()[torch.tensor([3]).cuda()]"
PREFETCHERS = """
import queue, threading, torch
X, rows = torch.arange(64.0).reshape(16, 4), torch.tensor([3, 5])
errors, batches, stop = [], queue.Queue({room}), threading.Event()
def prefetch():
    while not stop.is_set():
        try:
            batches.put(X[rows].sum().item())
        except Exception as error:
            errors.append(repr(error))
threads = [threading.Thread(target=prefetch, daemon=True) for _ in range(2)]
for thread in threads:
    thread.start()
"""
# Taking a batch wakes a thread that waits for room, just as the checks are turned off.
SWITCHING = """
for _ in range(100):
    %nbdiag watch
    assert batches.get() == 140
    %nbdiag watch off
"""
STOP = """
stop.set()
while any(thread.is_alive() for thread in threads):
    while not batches.empty():
        batches.get()
"""


def leaves_the_dispatcher(kernel):
    """One of the kernel's own threads may be busy at the end of a cell, but not of every one."""
    return any(kernel.ok(IN_DISPATCHER).value == "False" for _ in range(20))


@pytest.mark.parametrize("room", [0, 2], ids=["busy", "often waiting"])
def test_switching_the_checks_breaks_no_prefetching_thread(kernel, room):
    kernel.ok(PREFETCHERS.format(room=room))
    kernel.ok(SWITCHING)
    for _ in range(10):
        kernel.ok("%%diagnose\nassert batches.get() == 140")
    assert "BadOperandError" in kernel.run(f"%%diagnose\n{BAD_INDEX}").error
    kernel.ok(STOP)
    assert kernel.evaluate("errors") == []
    assert leaves_the_dispatcher(kernel)


def test_kernels_that_must_stay_for_a_thread_check_nothing(kernel):
    kernel.ok("%config NbDiag.auto_rerun = False\nimport threading, time, torch")
    kernel.ok("threading.Thread(target=lambda: time.sleep(600), daemon=True).start()")
    kernel.ok("%nbdiag watch\n%nbdiag watch off")
    assert kernel.evaluate(IN_DISPATCHER)
    assert "device-side assert" in kernel.run(f"{BAD_INDEX}.item()").error


def test_waiting_threads_do_not_keep_the_kernels_in(kernel):
    kernel.ok("import concurrent.futures, sys, threading, torch\ninterval = sys.getswitchinterval()")
    kernel.ok("pool = concurrent.futures.ThreadPoolExecutor()\npool.submit(torch.ones, 1).result()")
    kernel.ok("threading.Thread(target=threading.Event().wait, daemon=True).start()\n%nbdiag watch")
    assert kernel.evaluate(IN_DISPATCHER)
    kernel.ok("%nbdiag watch off")
    assert leaves_the_dispatcher(kernel) and kernel.evaluate("sys.getswitchinterval() == interval")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare `raise` puts the first traceback back")
@pytest.mark.parametrize("magic", ["%nbdiag watch", "%%diagnose"])
def test_the_traceback_of_a_refusal_ends_at_the_users_call(kernel, magic):
    kernel.ok(f"import torch\ndef look_up():\n    return {BAD_INDEX}")
    [error] = (content for _, kind, content in kernel.run(f"{magic}\nlook_up()").arrivals if kind == "error")
    *frames, message = (re.sub(r"\x1b\[[\d;]*m", "", part) for part in error["traceback"])
    assert message.startswith("BadOperandError") and BAD_INDEX in frames[-1]
    assert not re.search(r"hidden|guard\.py|intercept\.py|_ops\.py", "".join(frames))


def test_on_an_unsupported_torch_the_checks_stay_off_and_the_user_is_told(start_kernel):
    kernel = start_kernel(load=False)
    kernel.ok("import torch\ntorch.__version__ = torch.torch_version.TorchVersion('2.2.2')")
    assert "torch 2.2.2 is not supported" in kernel.ok("%load_ext nbdiag").text
    kernel.ok("%nbdiag watch")
    assert not kernel.evaluate(IN_DISPATCHER)
