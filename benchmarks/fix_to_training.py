"""From pressing Fix to the next good step, against editing by hand, restarting and running all.

Sleep stands for two minutes of preparation and training. It takes about five minutes.
"""

import os
import tempfile
import time
from contextlib import closing

from tests.kernel import Kernel

CELLS = [
    "%load_ext nbdiag\n%config NbDiag.try_budget = 200",
    "import time, torch\nfrom torch import nn\n"
    "def prepare():\n    time.sleep(40)\n    return torch.randn(3200, 8)\nfeatures = prepare()",
    "labels = features[:, :5].argmax(1)\nmore_labels = labels.clone()\nmore_labels[7] = -1",
    "model = nn.Linear(8, 5).cuda()\ncriterion = nn.CrossEntropyLoss()\nadam = torch.optim.Adam(model.parameters())\n"
    "def step(labels):\n    loss = criterion(model(features.cuda()), labels.cuda())\n"
    "    adam.zero_grad(); loss.backward(); adam.step()\n    return loss.item()",
    "for _ in range(80):\n    step(labels)\n    time.sleep(1)",
    "step(more_labels)",
]


def main():
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "XDG_STATE_HOME": folder, "TMPDIR": folder}
        with closing(Kernel(folder, env)) as kernel:
            counts = [kernel.run(cell).count for cell in CELLS]
            edits = kernel.answer()["fixes"][0]["edits"]
            began = time.monotonic()
            kernel.ok("%nbdiag fix 1")
            kernel.ok(CELLS[-1])
            with_fix = time.monotonic() - began
        by_count = dict(zip(counts, CELLS, strict=True))
        for edit in edits:
            by_count[edit["cell"]] = by_count[edit["cell"]].replace(edit["old"], edit["new"])
        began = time.monotonic()
        with closing(Kernel(folder, env)) as kernel:
            for cell in list(by_count.values())[1:]:
                kernel.ok(cell)
            by_hand = time.monotonic() - began
    print(f"{with_fix:.1f} s against {by_hand:.0f} s: {with_fix / by_hand:.3f} x   (target 0.1)")


if __name__ == "__main__":
    main()
