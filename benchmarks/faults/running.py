"""Run a notebook in an IPython shell, in a fork of this process, which has imported the libraries and no more."""

import importlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

from nbdiag.model.place import Edit, applied

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking the driver would leave CUDA unusable in a fork.
os.environ["USE_HUB_KERNELS"] = "0"  # transformers would ask the Hub for optional GPU kernels.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def training(notebook):
    """What the notebook's model is fed and what comes of it, without nbdiag."""
    return _forked(_training, notebook)


def diagnosis(notebook):
    return _forked(_diagnosis, notebook)


def with_edits(notebook, edits):
    """The notebook's cells count from 2, after `%load_ext nbdiag`."""
    edits = [Edit(**edit) for edit in edits]
    cells = [
        applied(text, [one for one in edits if one.cell == count]) for count, text in enumerate(notebook["cells"], 2)
    ]
    files = {
        name: applied(text, [one for one in edits if one.file and Path(one.file).name == name])
        for name, text in notebook["files"].items()
    }
    return {**notebook, "cells": cells, "files": files}


def _forked(function, notebook):
    for line in re.findall(
        r"(?m)^(?:from|import) (?:torch|transformers|datasets|lightning|pandas|sklearn|timm)\b.*",
        "\n".join(notebook["cells"]),
    ):
        exec(line, {})
    importlib.import_module("torch._dynamo")
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=_inside, args=(function, notebook, folder, theirs))
        process.start()
        theirs.close()
        result = ours.recv()
        process.join()
    return result


def _inside(function, notebook, folder, pipe):
    os.chdir(folder)
    sys.path.insert(0, folder)
    os.environ.update(notebook.get("env", {}))
    for name, text in notebook.get("files", {}).items():
        Path(name).write_text(text, encoding="utf-8")
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    pipe.send(function(InteractiveShell.instance(), notebook["cells"]))
    os._exit(0)


def _first_error(shell, cells):
    for cell in cells:
        if error := shell.run_cell(cell, store_history=True).error_in_exec:
            return repr(error)[:200]
        if shell.user_ns.get("_exit_code"):
            return "the command failed"
    return ""


def _diagnosis(shell, cells):
    import nbdiag

    _first_error(shell, ["%load_ext nbdiag\n%config NbDiag.try_budget = 200", *cells])
    if nbdiag.last() is None:
        shell.run_cell("%diagnose", store_history=True)
    return nbdiag.last() and nbdiag.last().to_dict()


def _training(shell, cells):
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from tests.repair.spy import spy_on_training

    spy, trained = spy_on_training(), set()

    def stepping(optimizer, *_):
        trained.update(
            weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None
        )

    register_optimizer_step_pre_hook(stepping)
    # A script runs in this process, where it can be watched.
    error = _first_error(
        shell,
        [
            re.sub(
                r"^!python (\S+)(.*)",
                r"import runpy, sys; sys.argv = '\1\2'.split(); runpy.run_path('\1', run_name='__main__');",
                cell,
            )
            for cell in cells
        ],
    )
    try:
        torch.cuda.synchronize()
    except RuntimeError as late:
        error = error or repr(late)[:200]
    return {
        "error": error,
        "labels": sorted(Counter(spy.labels).values()),
        "ids": sum(map(len, spy.ids)),
        "samples": spy.samples,
        "trained": len(trained),
        "loss": statistics.fmean(spy.losses or [0]),
    }
