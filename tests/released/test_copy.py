"""A copy of a training that release 0.1.0 saved."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

MAKE = """\
import torch
model = torch.nn.Linear(4, 3).cuda()
optimizer = torch.optim.Adam(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)"""


@pytest.mark.gpu
def test_it_is_offered_and_loads_whole(start_kernel, folder, tmp_path):
    notebook = hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]
    (root := tmp_path / f"nbdiag.kept.{os.getuid()}").mkdir(mode=0o700)
    (left := root / f"{notebook}-4194305-x").mkdir()
    shutil.copy(sample := Path(__file__).with_name("training.pt"), left)
    kernel = start_kernel(load=False, TMPDIR=str(tmp_path))
    assert "left a copy" in kernel.ok("%load_ext nbdiag").text
    kernel.ok(MAKE)
    assert "as of step 20 (cell 3): model, optimizer and schedule" in kernel.ok("%nbdiag recover").words
    assert kernel.evaluate(f"model.weight.equal(torch.load({str(sample)!r})['models']['model']['weight'])")
    assert kernel.evaluate("[schedule.last_epoch, int(optimizer.state[model.bias]['step'])]") == [20, 20]
