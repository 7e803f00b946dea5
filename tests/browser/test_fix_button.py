"""From a failure to a cell that runs, in one kernel and by what the panel shows alone."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.emulated, pytest.mark.one_stack]

LOAD = "%load_ext nbdiag\n%config NbDiag.try_budget = 200"
LOSS = "torch.nn.functional.cross_entropy(model({}.cuda()), {}.cuda())"
MODULE = "import torch\n\n\ndef kinds(rows):\n    return torch.arange(rows) % 3 + 1\n"
BAD_LABEL = [
    "import torch\nx, stars = torch.randn(12, 6), torch.tensor([1, 2, 3] * 4)\nmodel = torch.nn.Linear(6, 3).cuda()",
    f"print('loss', {LOSS.format('x', 'stars')}.item())",
]
AFTER_TRAINING = [
    "sgd = torch.optim.SGD(model.parameters(), 0.1)\n"
    f"for _ in range(9):\n    sgd.zero_grad(); {LOSS.format('x', '(x[:, 0] > 0).long()')}.backward(); sgd.step()\n"
    "trained = model.weight.tolist()",
    "checked = torch.tensor([0, 1, 2, -1] * 3)\n"
    f"print('loss', {LOSS.format('x', 'checked')}.item(), model.weight.tolist() == trained)",
]
IN_A_MODULE = ["import flows\nkinds = flows.kinds(12)", f"print('loss', {LOSS.format('x', 'kinds')}.item())"]
FULL_CARD = [
    "deep = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(40)])\n"
    "deep = deep.cuda()\nrows = torch.randn(40000, 64)",
    "for batch in torch.utils.data.DataLoader(rows, batch_size=40000):\n"
    "    deep(batch.cuda()).sum().backward()\nprint('loss 0')",
]


@pytest.fixture
def env(env):
    return {**env, "EMU_GPU_MB": "300"}


def text_of(lab, index):
    return lab.cell(index).locator(".cm-content")


def fail_fix_and_run(lab, first, failing):
    for index in range(first, failing + 1):
        lab.run(index)
    number = re.search(r"Then run cell (\d+) again", lab.panel(failing).inner_text())[1]
    expect(lab.cell(failing).locator(".jp-InputPrompt")).to_have_text(f"[{number}]:")
    lab.button(failing, re.compile(r"^Fix( 1)?$")).click()
    expect(lab.cell(failing).get_by_text(f"Now run cell {number} again.").locator("visible=true")).to_have_count(1)
    lab.run(failing)
    output = lab.cell(failing).locator(".jp-OutputArea")
    expect(output).to_contain_text(re.compile(r"loss \d"))
    expect(lab.panel(failing)).to_have_count(0)
    return output


def test_a_bad_label_a_fault_after_training_a_module_and_a_full_card(lab):
    (lab.folder / "flows.py").write_text(MODULE)
    lab.open(LOAD, *BAD_LABEL, *AFTER_TRAINING, *IN_A_MODULE, *FULL_CARD)
    fail_fix_and_run(lab, 0, 2)
    lab.run(1)
    expect(text_of(lab, 1)).to_contain_text("- 1")

    expect(fail_fix_and_run(lab, 3, 4)).to_contain_text("True")
    expect(text_of(lab, 4)).to_contain_text("ignore_index=-1")

    fail_fix_and_run(lab, 5, 6)
    assert (lab.folder / "flows.py").read_text() != MODULE

    fail_fix_and_run(lab, 7, 8)
    expect(text_of(lab, 8)).not_to_contain_text("batch_size=40000")
