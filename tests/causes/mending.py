"""One kernel shared by a module's tests, in which a notebook fails and is then changed as the panel says."""

import re
import tempfile
import textwrap

import pytest

from tests import fork_server
from tests.causes.renaming import Renaming
from tests.kernel import Kernel

IMPORTS = (
    "import torch, numpy as np\nfrom torch import nn\nimport torch.nn.functional as F\n"
    "from torch.utils.data import DataLoader, Dataset, TensorDataset"
)
FORGET = "for _name in get_ipython().run_line_magic('who_ls', ''): del globals()[_name]"
CHINESE = re.compile(r"[\u4e00-\u9fff]")


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    """Emulated, its GPU has 200 MiB and is its own."""
    state = str(tmp_path_factory.mktemp("state"))
    variables = {**fork_server.USUAL_ENV, "NBDIAG_DEBUG": "1"}
    with tempfile.TemporaryDirectory(dir="/dev/shm" if "EMU_GPU_LEDGER" in variables else None) as ledger:
        variables.update(XDG_STATE_HOME=state, IPYTHONDIR=state, EMU_GPU_LEDGER=ledger, EMU_GPU_MB="200")
        popen = fork_server.popen(variables, fork_server.TORCH, reruns=True)
        kernel = Kernel(tmp_path_factory.mktemp("project"), variables, popen=popen)
        # Freezing what the imports made keeps the collection in each `%nbdiag free` short.
        kernel.ok(f"%load_ext nbdiag\n%xmode Plain\n{IMPORTS}\nimport gc, torch._dynamo\ngc.freeze()")
        kernel.ok("%config NbDiag.try_budget = 0")
        yield kernel
        kernel.close()


@pytest.fixture
def notebook(shared_kernel):
    return Notebook(shared_kernel)


class Notebook:
    def __init__(self, kernel):
        self.kernel, self.cells, self.answer, self.panel = kernel, {}, None, ""
        self.clear()

    def clear(self):
        self.kernel.ok(f"{FORGET}\n%nbdiag free\n{IMPORTS}")

    def fails(self, *cells):
        """Run cells of which the last fails, and return nbdiag's answer."""
        for cell in cells:
            source = textwrap.dedent(cell).strip()
            result = self.kernel.run(source) if cell is cells[-1] else self.kernel.ok(source)
            self.cells[result.count] = source
        assert result.error, "the last cell ran"
        assert result.panel, f"no panel for {result.error}\n{result.text}"
        assert "could not finish" not in result.text, result.text
        self.answer, self.panel = self.kernel.answer(), result.panel
        assert CHINESE.search(self.kernel.evaluate("__import__('nbdiag').last().explanation.summary.zh"))
        return self.answer

    def check_renamed(self):
        """The cells that have just failed must give the same cause and facts under meaningless names."""
        renaming, other = Renaming(IMPORTS, *self.cells.values()), Notebook(self.kernel)
        answer = renaming.restore(other.fails(*renaming.cells))
        assert (answer["cause"], answer["facts"]) == (self.answer["cause"], self.answer["facts"])

    def fix(self, index=0):
        return self.answer["fixes"][index]["code"]

    def advice(self, index=0):
        return self.answer["fixes"][index]["advice"]

    def edit(self, old, new):
        """Put `new` for the text `old`, at its indentation."""
        (count,) = [count for count, source in self.cells.items() if old in source]
        indent = re.search(rf"(?m)^( *).*{re.escape(old)}", self.cells[count])[1]
        self.cells[count] = self.cells[count].replace(old, new.replace("\n", "\n" + indent))

    def run_all(self):
        self.clear()
        for source in self.cells.values():
            self.kernel.ok(source)

    def run_last(self):
        self.kernel.ok(self.cells[max(self.cells)])
