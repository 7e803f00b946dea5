import pytest

from nbdiag.model.place import Edit, applied


@pytest.fixture
def follow_fix(kernel):
    """Run a cell that fails, and give its first fix and the cell with that fix's edits."""
    kernel.ok("%config NbDiag.try_budget = 200\nimport random, torch\nfrom torch import nn\ntorch.manual_seed(0)")

    def follow(cell):
        panel = kernel.run(cell).panel
        fix = kernel.answer()["fixes"][0]
        assert fix["trial"] == ("passed" if fix["edits"] else "untried"), panel
        return fix, applied(cell, [Edit(**edit) for edit in fix["edits"]])

    return follow
