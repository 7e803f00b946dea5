"""Break healthy notebooks, follow nbdiag's fixes, and compare the training with the healthy notebook's.

Usage: tests/on-gpu python -m benchmarks.faults [--each N] [--seed N] [NOTEBOOK.toml ...]
"""

import argparse
import random
from collections import Counter
from pathlib import Path

import tomllib

from benchmarks.faults import running
from benchmarks.faults.injection import mutants
from tests.repair.verdicts import VERDICTS, verdict_on

HERE = Path(__file__).parent


def differences(healthy, mended):
    """Labels and ids may be renumbered, so their histograms are compared, and not their values."""
    if mended["error"]:
        return [mended["error"]]
    found = [name for name in ("labels", "ids", "samples") if healthy[name] != mended[name]]
    found += ["fewer weights are trained"] * (mended["trained"] < healthy["trained"])
    return found + ["loss"] * (not abs(mended["loss"] - healthy["loss"]) <= 0.25 * healthy["loss"] + 0.05)


def judge(healthy, broken):
    def trouble_with(fix):
        return ", ".join(differences(healthy, running.training(running.with_edits(broken, fix["edits"]))))

    answer = running.diagnosis(broken)
    fixes = answer["fixes"] if answer else []
    verdict, right, troubles = verdict_on(fixes, trouble_with)
    shown = right or next(iter(fixes), {"edits": [], "advice": "no diagnosis", "applicability": None})
    edits = " | ".join(edit["new"].strip() for edit in shown["edits"])
    return verdict, " ".join([*troubles, f"[{shown['applicability']}]", edits or shown["advice"]])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(HERE.glob("*/*.toml")))
    parser.add_argument("--each", type=int, default=4, help="faults for each notebook")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--only", default="", help="a part of the fault's name")
    arguments, tallies = parser.parse_args(), {}
    for path in arguments.notebooks:
        notebook = tomllib.loads(path.read_text(encoding="utf-8"))
        healthy, tried = running.training(notebook), 0
        assert not healthy["error"], (path, healthy["error"])
        for name, broken in mutants(notebook, random.Random(arguments.seed + path.stem)):
            if tried == arguments.each:
                break
            if arguments.only in name and running.training(broken)["error"]:  # Else it has no fault to diagnose.
                tried += 1
                verdict, words = judge(healthy, broken)
                tallies.setdefault(path.parent.name, Counter())[verdict] += 1
                print(f"{verdict:7} {path.stem}: {name}\n        {words[:400]}", flush=True)
    for folder, tally in tallies.items():
        print(f"{folder}:", ", ".join(f"{tally[verdict]} {verdict}" for verdict in VERDICTS))


main()
