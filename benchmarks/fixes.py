"""Time from a failure to a tried fix, beside the two restarts that it replaces: one with blocking on, one with the fix.

Usage: tests/on-gpu python -m benchmarks.fixes [ROUNDS]
"""

import os
import statistics
import sys
import tempfile
import time

from benchmarks.rerun import IMPORTS, MODEL, PREPARATION, TRAINING, by_hand, until_confirmed
from tests.kernel import Kernel

PLAIN_LOOP = (IMPORTS, PREPARATION.format(seconds=0).replace("777", "500"), MODEL, TRAINING)
TRAINER = (
    "import torch\nfrom transformers import DistilBertConfig, DistilBertForSequenceClassification"
    "\nfrom transformers import Trainer, TrainingArguments",
    "stars = [1 + row % 5 for row in range(400)]\n"
    "reviews = [{'input_ids': torch.randint(500, (16,)), 'labels': star} for star in stars]",
    "config = DistilBertConfig(vocab_size=500, dim=32, n_layers=1, n_heads=2, hidden_dim=64, num_labels=5)\n"
    "model = DistilBertForSequenceClassification(config)",
    "arguments = TrainingArguments('out', num_train_epochs=1, save_strategy='no', report_to='none')\n"
    "Trainer(model, arguments, train_dataset=reviews).train()",
)


def with_nbdiag(folder, env, cells, budget):
    """Seconds to the confirmed cause and to the first fix that passed, and that fix."""
    kernel = Kernel(folder, env)
    try:
        for cell in (f"%load_ext nbdiag\n%config NbDiag.try_budget = {budget}", *cells[:-1]):
            kernel.ok(cell)
        result, answer = kernel.run(cells[-1]), kernel.answer()
    finally:
        kernel.close()
    failed = next(seconds for seconds, kind, _ in result.arrivals if kind == "error")
    shown = (
        seconds
        for seconds, _, content in result.arrivals
        if 'class="nbd-tried"' in content.get("data", {}).get("text/html", "")
    )
    return until_confirmed(result), next(shown, result.seconds) - failed, answer["fixes"][0]


def with_the_fix(folder, env, cells, edit):
    start = time.perf_counter()
    kernel = Kernel(folder, env)
    try:
        for cell in cells:
            kernel.ok(cell.replace(edit["old"], edit["new"]))
        return time.perf_counter() - start
    finally:
        kernel.close()


def one_round(folder, env, cells):
    cause, fixed, fix = with_nbdiag(folder, env, cells, 30)
    assert fix["trial"] == "passed", fix
    restarts = by_hand(folder, env, cells) + with_the_fix(folder, env, cells, fix["edits"][0])
    return fixed, restarts, cause, with_nbdiag(folder, env, cells, 0)[0]


def main(rounds):
    print(f"Device: {os.environ.get('TEST_DEVICE', 'as found')}. Median of {rounds}.")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as state:
        env = {**os.environ, "XDG_STATE_HOME": state, "IPYTHONDIR": state}
        for name, cells in ("A plain loop", PLAIN_LOOP), ("Trainer", TRAINER):
            figures = [one_round(folder, env, cells) for _ in range(rounds)]
            fixed, restarts, cause, cause_alone = map(statistics.median, zip(*figures, strict=True))
            print(f"{name}, a tried fix: {fixed:.1f} s against {restarts:.1f} s, {fixed / restarts:.2f} (target 0.6)")
            print(f"{name}, the confirmed cause: {cause:.1f} s, and {cause_alone:.1f} s with no trials")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
