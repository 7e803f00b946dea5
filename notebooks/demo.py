"""Run the quick-start in a real kernel and print what nbdiag shows. `make demo` picks the device."""

import subprocess
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

notebook = nbformat.read(Path(__file__).with_name("quickstart.ipynb"), as_version=4)
with tempfile.TemporaryDirectory() as folder:
    # The kernel's log would show each answer a second time.
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute(stderr=subprocess.DEVNULL)
for cell in notebook.cells:
    if errors := [output for output in cell.get("outputs", []) if output.output_type == "error"]:
        print(f"\n{'=' * 100}\nIn [{cell.execution_count}]:\n{cell.source}\n\n{errors[0].ename}: {errors[0].evalue}\n")
        print(*(output.data["text/plain"] for output in cell.outputs if output.output_type == "display_data"), sep="\n")
