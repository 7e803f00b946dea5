"""Ways of filling a real GPU, sized to the card. Each takes all of it."""

import os
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.hardware,
    pytest.mark.skipif(not os.environ.get("TEST_FILL_GPU"), reason="fills the GPU: set TEST_FILL_GPU=1, and run alone"),
]

SETUP = """
import torch
from torch import nn
TOTAL = torch.cuda.get_device_properties(0).total_memory
def block(share):
    return torch.empty(int(TOTAL * share), dtype=torch.uint8, device="cuda")
model = nn.Sequential(nn.Linear(4, 4096), nn.Tanh(), nn.Linear(4096, 4)).cuda()
rows = TOTAL // (4096 * 4)
"""


@pytest.fixture
def kernel(kernel):
    kernel.ok(SETUP)
    return kernel


def reason(kernel, cell):
    panel, answer = kernel.run(cell).panel, kernel.answer()
    assert (answer["cause"], answer["restart_needed"]) == ("out-of-memory", False), panel
    return answer["facts"]["reason"]


def fix(kernel, index=0):
    return kernel.answer()["fixes"][index]["code"]


def test_a_batch_too_large_is_split(kernel):
    kernel.ok("X_test = torch.ones(rows * 3 // 4, 4).cuda()")
    assert reason(kernel, "with torch.no_grad():\n    predictions = model(X_test).argmax(1)") == "batch-too-large"
    assert "nbdiag has released" in kernel.answer()["summary"]
    kernel.ok("with torch.no_grad():\n    predictions = torch.cat([model(part) for part in X_test.split(rows // 4)])")


def test_losses_kept_with_their_graphs(kernel):
    loop = "history = []\nfor _ in range(60):\n    loss = model(torch.ones(rows // 40, 4).cuda()).sum()\n    "
    assert reason(kernel, loop + "history.append(loss)") == "graphs-kept"
    kernel.ok(fix(kernel, 1))
    kernel.ok(loop + "history.append(loss.item())")


def test_an_old_model_held_by_its_optimizer(kernel):
    build = "big = nn.Linear(4096, rows * 6 // 10, bias=False, device='cuda')"
    kernel.ok(f"{build}\nfirst = torch.optim.SGD(big.parameters())\ndel big")
    assert reason(kernel, build) == "old-model"
    kernel.ok(fix(kernel))
    kernel.ok(build)


def test_another_process(kernel, env):
    hog = SETUP + "held = block(0.7)\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", hog], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert reason(kernel, "more = block(0.5)") == "other-process"
        assert fix(kernel) == f"!kill {other.pid}"
        other.kill()
    kernel.ok("more = block(0.5)")


def test_fragmentation_is_mended_by_expandable_segments(kernel, start_kernel):
    cell = "block(0.9)\nkept = [block(0.45), block(0.05)].pop()\nmore = block(0.6)"
    panel = kernel.run(cell).panel
    assert kernel.answer()["cause"] == "memory-fragmentation", panel
    setting = fix(kernel)
    kernel.close()
    mended = start_kernel()
    for source in (setting, SETUP, cell):
        mended.ok(source)


def test_a_dead_kernel_that_holds_most_of_the_gpu_is_rerun_on_the_cpu(kernel):
    kernel.ok("held = block(0.6)\ntable = torch.ones(90, 8).cuda()\nids = torch.tensor([3, 104]).cuda()")
    panel = kernel.run("found = table.index_select(0, ids)\nprint(found.sum().item(), held[0])").panel
    answer = kernel.answer()
    assert (answer["facts"].get("value"), answer["rerun"]["device"]) == (104, "cpu"), panel
