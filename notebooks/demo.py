"""Run the quick-start in a real kernel, make its fix, and print what a user would see. `make demo` picks the device."""

import os
import tempfile
from contextlib import closing
from pathlib import Path

import nbformat

from tests.kernel import Kernel


def show(source, result):
    printed = "\n".join(line for line in result.words.splitlines() if "Assertion" not in line)
    print(f"\n{'=' * 100}\n{source}\n{'-' * 100}\n{result.error.partition(chr(10))[0]}\n{printed}".rstrip())


notebook = nbformat.read(Path(__file__).with_name("quickstart.ipynb"), as_version=4)
sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
with tempfile.TemporaryDirectory() as folder, closing(Kernel(folder, dict(os.environ))) as kernel:
    for source in sources:
        show(source, result := kernel.run(source))
        if result.error:
            show("%nbdiag fix 1", kernel.recover("%nbdiag fix 1"))
            show(source, kernel.ok(source))
    print(f"\n{'=' * 100}\nRun all, once more: {[kernel.ok(source) for source in sources][-1].text}")
