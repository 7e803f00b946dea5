"""After a full GPU, what only the failed call held is released, and nothing that the user can still reach."""

import pytest

from tests.causes import mending

notebook, shared_kernel = mending.notebook, mending.shared_kernel

pytestmark = pytest.mark.emulated

MIB = 2**20
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(4, 1024), nn.Sequential(*[nn.Tanh() for _ in range(30)])
    def forward(self, x):
        wide = self.first(x)
        state = SimpleNamespace(newest=self.rest[:8](wide))
        mean = state.newest.mean()
        return self.rest(state.newest)
from types import SimpleNamespace
net = Net().cuda()
"""


def variables_of(notebook, function):
    """Makes `seen` what `%debug` shows in the user's function."""
    notebook.kernel.ok(
        "import sys, traceback\n"
        "frames = [frame for frame, _ in traceback.walk_tb(sys.last_traceback) if frame.f_globals is globals()]\n"
        f"seen = next(frame.f_locals for frame in frames if frame.f_code.co_name == {function!r})"
    )


def test_the_next_try_has_room_and_the_frames_can_still_be_debugged(notebook):
    answer = notebook.fails(NET, "net(torch.ones(2048, 4).cuda()).sum().backward()")
    assert answer["facts"]["released_bytes"] > 130 * MIB and "nbdiag has released" in answer["summary"]
    assert notebook.kernel.evaluate("torch.cuda.memory_allocated()") < 20 * MIB
    variables_of(notebook, "forward")
    shown = "[seen['x'].sum().item(), list(seen['wide'].shape), seen['wide'].is_meta, seen['mean'].isfinite().item()]"
    assert notebook.kernel.evaluate(shown) == [8192, [2048, 1024], True, True]
    notebook.kernel.ok("net(torch.ones(512, 4).cuda()).sum().backward()")


def test_what_a_variable_or_a_closure_shares_with_the_frames_stays_whole(notebook):
    notebook.fails(
        NET,
        """
        kept, readers = [], []
        def step(losses):
            shared = net.first(torch.ones(2, 4).cuda()).sum()
            readers.append(lambda: shared)
            losses.append(net.first(torch.ones(2, 4).cuda()).tanh().sum())
            net(torch.ones(2048, 4).cuda())
        """,
        "step(kept)",
    )
    notebook.kernel.ok("kept[0].backward()\nreaders[0]().backward()")
    assert notebook.kernel.evaluate("net.first.weight.grad.abs().sum().item()") > 0


def test_a_model_and_results_that_are_local_to_the_failed_function_keep_their_values(notebook):
    notebook.fails(
        NET,
        """
        def main():
            local, features = Net().cuda(), [torch.ones(2**20, device="cuda")]
            local(torch.ones(2048, 4).cuda())
        """,
        "main()",
    )
    variables_of(notebook, "main")
    assert notebook.kernel.evaluate("[seen['local'].first.weight.is_cuda, seen['features'][0].sum().item()]") == [
        True,
        2**20,
    ]
