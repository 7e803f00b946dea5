"""The main job with torch's Windows build. It has no CUDA, so `late_gpu` stands in for the device's late errors."""

from pathlib import Path

LIBRARY = {"PYTHONPATH": str(Path(__file__).parent / "site-packages")}
TRIALS = "%config NbDiag.try_budget = 900"
DATA = """\
import torch, late_gpu
rows, stars = torch.rand(6, 4), [1, 2, 3, 1, 2, 3]
labels = torch.tensor(stars)  # 星级
model = torch.nn.Linear(4, 3)"""
STEP = """\
loss = late_gpu.cross_entropy(model(rows), labels)
loss.backward()"""


def test_a_late_assert_gets_its_line_its_value_and_a_tried_fix(start_kernel, folder):
    kernel = start_kernel(**LIBRARY)
    kernel.run("%%diagnose\nimport torch\ntorch.nn.Embedding(30, 4)(torch.tensor([2, 77]))")
    assert kernel.answer()["facts"]["value"] == 77

    kernel.ok(TRIALS)
    data = kernel.ok(f"{DATA}\ntorch.save(model.state_dict(), 'Model 模型.pt')").count
    saved = (folder / "Model 模型.pt").read_bytes()
    (folder / "Model 模型.pt").write_bytes(saved + b"the user's")

    failed = kernel.run(STEP, limit=900)
    answer = kernel.answer()
    assert "device-side assert" in failed.error and failed.has_widget
    assert (answer["cause"], answer["confidence"]) == ("label-out-of-range", "confirmed"), failed.panel
    assert (answer["location"]["line"], answer["facts"]["value"], answer["facts"]["limit"]) == (1, 3, 3)
    assert (folder / "Model 模型.pt").read_bytes() == saved + b"the user's"

    fix = answer["fixes"][0]
    assert fix["trial"] == "passed", failed.panel
    (edit,) = fix["edits"]
    assert edit["cell"] == data
    kernel.ok(f"{DATA.replace(edit['old'], edit['new'])}\n{STEP}")
    assert kernel.evaluate("labels.tolist()") == [0, 1, 2, 0, 1, 2]


def test_a_scripts_late_assert_gets_a_tried_fix_that_mends_the_file(start_kernel, folder):
    script = folder / "训练 train.py"
    script.write_bytes(original := f"{DATA}\n{STEP}\nprint(labels.tolist())\n".replace("\n", "\r\n").encode())
    kernel = start_kernel(**LIBRARY)
    kernel.ok(TRIALS)

    failed = kernel.ok('!python "训练 train.py"', limit=900)
    answer = kernel.answer()
    assert "Failed here 训练 train.py, line 5" in failed.panel and answer["facts"]["value"] == 3, failed.panel
    assert answer["fixes"][0]["trial"] == "passed" and script.read_bytes() == original, failed.panel

    kernel.ok("%nbdiag apply")
    assert (folder / "训练 train.py.orig").read_bytes() == original
    assert script.read_bytes().count(b"\r\n") == script.read_bytes().count(b"\n")
    assert "[0, 1, 2, 0, 1, 2]" in kernel.ok('!python "训练 train.py"').text


def test_recovery_by_hand_brings_back_the_variables_and_the_training(start_kernel, home):
    as_if_on_gpu = "import torch\ntorch.Tensor.is_cuda = True"  # Only training on the GPU is copied.
    kernel = start_kernel()
    kernel.ok("%config NbDiag.protect_after = 0\n%config NbDiag.auto_rerun = False")
    kernel.ok(as_if_on_gpu)
    kernel.ok(
        "名字 = {'猫': 0}\nmodel = torch.nn.Linear(4, 1)\nsgd = torch.optim.SGD(model.parameters(), 0.1, 0.9)\n"
        "def train():\n    for _ in range(3):\n"
        "        sgd.zero_grad(); model(torch.ones(4)).pow(2).sum().backward(); sgd.step()"
    )
    kernel.ok("train()")
    kernel.ok("train()")
    weights = kernel.evaluate("model.weight.tolist()")
    kernel.run("raise RuntimeError('CUDA error: an illegal memory access was encountered')")
    assert kernel.answer()["restart_needed"]
    assert "restart it from the menu" in str(kernel.ok("%nbdiag recover").displays)
    kernel.close()

    kernel = start_kernel(load=False)
    assert "saved its variables" in kernel.ok("%load_ext nbdiag").text
    kernel.ok(as_if_on_gpu)
    assert "Back: " in kernel.ok("%nbdiag recover").words
    assert kernel.evaluate("[名字, model.weight.tolist()]") == [{"猫": 0}, weights]
    kernel.ok("train()")
    assert kernel.evaluate("model.weight.tolist()") != weights
    # Windows removes no file that is still open.
    assert not list(home.glob("Temp/nbdiag.kept.*/*/variables.*"))
