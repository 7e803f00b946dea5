"""Each fixer has an example in `examples.toml`, on which the panel shows what that fixer proposes."""

import sys
from pathlib import Path

import pytest

from nbdiag.repair.fixers.fixer import all_fixers
from tests.test_acceptance import bare, forked

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

EXAMPLES = tomllib.loads(Path(__file__).with_name("examples.toml").read_text(encoding="utf-8"))
SETUP = """%config NbDiag.try_budget = 200
import random, numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
torch.manual_seed(0)"""


def marked(name):
    needs = pytest.mark.emulated if "env" in EXAMPLES[name] else pytest.mark.gpu
    return pytest.param(name, marks=[needs, forked(EXAMPLES[name]["cell"], reruns=True), pytest.mark.one_stack])


def test_every_fixer_has_an_example():
    assert set(EXAMPLES) == set(all_fixers())
    cases = {path.stem for path in (Path(__file__).parents[1] / "acceptance" / "repairs").glob("*.toml")}
    assert all("cell" in example or example["case"] in cases for example in EXAMPLES.values())


@pytest.mark.parametrize("name", [marked(name) for name, example in EXAMPLES.items() if "cell" in example])
def test_the_example_gets_the_fixers_answer(name, start_kernel):
    example = EXAMPLES[name]
    kernel = start_kernel(**example.get("env", {}))
    kernel.ok(SETUP)
    panel = kernel.run(example["cell"]).panel or kernel.run("%diagnose").panel
    print(panel)
    assert "A trial crashed" not in panel
    fixes = kernel.answer()["fixes"]
    if example.get("in_words"):
        assert bare(example["gives"]) in bare(panel) and not any(fix["edits"] for fix in fixes)
    else:
        [fix] = [fix for fix in fixes if bare(example["gives"]) in bare(fix["code"])]
        assert (fix["trial"], fix["applicability"]) == ("passed", "safe" if example.get("safe") else "choice")
