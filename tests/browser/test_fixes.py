"""From a failing cell to a mended notebook, in JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.gpu]

DATA = """import torch
x = torch.randn(12, 6, device="cuda")
labels = torch.tensor([1, 2, 3] * 4, device="cuda")
model = torch.nn.Linear(6, 3).cuda()"""
TRAINING = "loss = torch.nn.functional.cross_entropy(model(x), labels)\nprint('loss', loss.item())"


def test_a_tried_fix_is_copied_or_applied_and_the_mended_notebook_runs(lab):
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    lab.open("%load_ext nbdiag\n%config NbDiag.try_budget = 200", DATA, TRAINING, "%nbdiag apply")
    for index in range(3):
        lab.run(index)
    panel, mended = lab.panel(2), DATA.replace('* 4, device="cuda")', '* 4, device="cuda") - 1')
    expect(panel.locator(".nbd-tried").first).to_contain_text("cell 3 then ran to its end")
    expect(panel.locator(".nbd-new").first).to_contain_text(mended.split("\n")[2])
    choices = panel.locator(".nbd-rows").bounding_box()  # Both are within what a laptop's screen shows of a notebook.
    assert choices["y"] + choices["height"] - panel.bounding_box()["y"] < 480
    lab.button(2, "Copy").first.click()
    assert lab.page.evaluate("navigator.clipboard.readText()").strip() == mended

    lab.run(3)
    expect(lab.cell(4)).to_contain_text("- 1")
    lab.restart()
    for index in (4, 2):
        lab.run(index)
    expect(lab.cell(2).locator(".jp-OutputArea-output")).to_have_text(re.compile(r"^loss \d"))
