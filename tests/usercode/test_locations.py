import pytest

from nbdiag.usercode.locations import Places


def test_a_file_is_a_librarys_just_when_an_installer_has_listed_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    listed, own = ["plots/draw/lines.py", "six.py", "space/part/core.py"], ["train.py", "mine/six.py", "plots/own.py"]
    for name in (*listed, *own, "plots/__init__.py", "plots/draw/__init__.py", "space/part/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("pass\n")
    (tmp_path / "plots-1.0.dist-info").mkdir()
    (tmp_path / "plots-1.0.dist-info" / "RECORD").write_text("".join(f"{name},,\n" for name in listed))
    assert [name for name in (*listed, *own) if Places().find(str(tmp_path / name), 1, "f")] == own


@pytest.mark.parametrize(
    ("name", "is_own"),
    [
        ("unsloth_compiled_cache/UnslothSFTTrainer.py", False),
        (".cache/huggingface/modules/transformers_modules/org/net/modeling_net.py", False),
        (".cache/torch/hub/ultralytics_yolov5_master/hubconf.py", False),
        ("torchinductor_ann/ab/module.py", False),
        ("torch_geometric.nn.conv.gcn_conv_GCNConv_propagate_lva7z761.py", False),
        ("label_propagate_baseline.py", True),
        ("huggingface/train.py", True),
    ],
)
def test_generated_and_downloaded_code_is_not_the_users(tmp_path, name, is_own):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("pass\n")
    assert bool(Places().find(str(tmp_path / name), 1, "f")) == is_own
