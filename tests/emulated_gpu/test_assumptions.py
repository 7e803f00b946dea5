"""The emulator does what `assumptions.py` asks of a card. Tests on a card share it, so there the script runs alone."""

import subprocess
import sys

import pytest

from tests.emulated_gpu import assumptions

pytestmark = [pytest.mark.emulated, pytest.mark.forked]
TWO_CARDS = """
import assumptions, ctypes, os, torch
assumptions.driver = ctypes.CDLL("libcuda.so.1")
values = torch.arange(4, dtype=torch.int32, device="cuda:1")
handle = assumptions.export(values)
assert not assumptions.works(lambda: values[values + 9].cpu())
for card in "01":
    print(assumptions.ask_reader("block", *handle, env=dict(os.environ, CUDA_VISIBLE_DEVICES=card)))
"""
NO_IPC = """
import assumptions, ctypes, torch
assumptions.driver = ctypes.CDLL("libcuda.so.1")
print(assumptions.handle_error(torch.ones(1, device="cuda")))
"""


@pytest.fixture
def run(env, popen_for, request):
    def run(*arguments, **variables):
        variables = env | variables
        process = popen_for(variables)(
            [sys.executable, *arguments],
            env=variables,
            cwd=request.path.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, output + errors
        return output

    return run


@pytest.mark.parametrize("name", assumptions.VARIABLES)
def test_the_emulator_keeps_its_assumption(run, name):
    run(assumptions.__file__, name, **assumptions.VARIABLES[name])


def test_a_second_cards_memory_opens_only_in_a_context_on_that_card(run):
    assert run("-c", TWO_CARDS, EMU_GPU_CARDS="T4,T4").splitlines() == ["217", "[0, 1, 2, 3]"]


def test_ipc_can_be_switched_off(run):
    assert run("-c", NO_IPC, EMU_GPU_IPC="0") == "801\n"
