import json

import pytest

from tests.notebook.cells import BAD_LOOKUP, IN_CHILD, LATE, TABLE

pytestmark = pytest.mark.forked


def test_the_bare_command_shows_the_status_and_the_other_commands(kernel):
    text = kernel.ok("%nbdiag").text
    assert "Watch: off" in text and all(
        word in text for word in ("%%diagnose", "watch", "free", "env", "report", "repro")
    )
    kernel.ok("%nbdiag watch")
    assert "Watch: on" in kernel.ok("%nbdiag").text


def test_bad_input_gets_a_clear_error(kernel):
    for cell, words in {
        "%diagnose": "no cell has failed",
        "%nbdiag wach": "invalid choice",
        "%nbdiag watch of": "takes `off`",
        "%nbdiag rerun": "no failure",
        "%nbdiag report": "no diagnosis",
        "%nbdiag explain": "needs a file",
        "%nbdiag explain missing.log": "missing.log",
        "%%diagnose --rerunn\npass": "unrecognized",
    }.items():
        result = kernel.run(cell)
        assert words in result.text and result.tracebacks == 0, cell
    kernel.run("%config NbDiag.language = 'fr'")
    kernel.run("1 / 0")
    assert "ZeroDivisionError" in kernel.ok("%diagnose").text


def test_a_passing_cell_behaves_as_without_the_magic(kernel):
    body = "import asyncio, random\nrandom.seed(1)\nawait asyncio.sleep(0)\nmade = random.random()\nmade, 'shown'"
    plain, checked = kernel.ok(body), kernel.ok(f"%%diagnose\n{body}")
    assert checked.value == plain.value and "shown" in checked.value and not checked.displays
    assert kernel.ok("%%diagnose\n%%time\ntimed = 5").text.startswith("CPU times") and kernel.evaluate("timed") == 5


def test_explain_shows_a_log_in_the_panel(kernel, folder):
    (folder / "my log.txt").write_text("RuntimeError: CUDA error: invalid device ordinal", encoding="utf-16")
    assert kernel.ok('%nbdiag explain "my log.txt"').has_widget
    assert kernel.answer()["cause"] == "invalid-device"


def test_diagnose_repeats_the_last_answer_without_a_second_rerun(kernel):
    kernel.run(LATE)
    first = kernel.answer()
    assert "confirmed" in kernel.ok("%diagnose").panel and kernel.answer() == first


def test_a_cell_tried_in_the_fresh_process_leaves_no_trace_in_the_kernel(kernel):
    kernel.ok("rows = [1]")
    result = kernel.ok("%%diagnose --rerun\nrows.append(2)\nprint('there:', rows)")
    assert result.text == "there: [1, 2]\n" and "passed" in result.panel
    assert kernel.ok("%%diagnose --rerun\nprint(rows)").text == "[1]\n"
    failed = kernel.run("%%diagnose --rerun\nrows[4]")
    assert failed.tracebacks == 1 and "IndexError" in failed.error and kernel.answer() is None


def test_reports_lose_secrets_and_overwrite_nothing(kernel, folder):
    (folder / "nbdiag-report.md").write_text("mine")
    kernel.ok("import getpass; word = getpass.getpass()", typed=["swordfish"])
    kernel.run(f"login = 'swordfish', 'hf_{'a1' * 17}', '/home/mira/data'; {LATE}")
    assert f"nbdiag-report-2.md and nbdiag-report-2.json in {folder}." in kernel.ok("%nbdiag report").text
    assert (folder / "nbdiag-report.md").read_text() == "mine"
    for suffix in ("md", "json"):
        saved = (folder / f"nbdiag-report-2.{suffix}").read_text()
        assert "login = '[removed]', '[removed]', '~/data'" in saved
    assert json.loads(saved)["cause"] == "illegal-memory-access"
    assert "Nothing was saved" in kernel.ok("%nbdiag report no/such/folder").text


@pytest.mark.parametrize(("locale", "words"), [("zh_CN.UTF-8", "重启"), ("de_DE.UTF-8", "No restart is needed")])
def test_the_language_follows_the_locale(start_kernel, locale, words):
    kernel = start_kernel(LANGUAGE=locale, arguments=["--NbDiag.auto_rerun=False"])
    assert words in kernel.run(LATE).panel


def test_a_rerun_can_be_left_to_the_user(kernel):
    kernel.ok("%config NbDiag.auto_rerun = False")
    kernel.run(f"assert {IN_CHILD} or True\n{LATE}")
    assert kernel.answer()["rerun"]["outcome"] == "offered"
    assert kernel.ok("%nbdiag rerun").has_widget and kernel.answer()["rerun"]["outcome"] == "reproduced"


def test_force_starts_a_rerun_that_the_isolation_cannot_hold(start_kernel, folder):
    (folder / "psycopg2.py").touch()
    kernel = start_kernel(NBDIAG_ISOLATION="python")
    kernel.run(f"import psycopg2\n{LATE}")
    assert (kernel.answer()["rerun"]["outcome"], kernel.answer()["rerun"]["reason"]) == ("offered", "hazard")
    kernel.ok("%diagnose --force")
    assert kernel.answer()["rerun"]["outcome"] == "reproduced"


@pytest.mark.gpu
@pytest.mark.forked(reruns=True)
def test_after_a_fault_later_errors_point_back_and_a_fix_can_be_tried_before_restarting(kernel, folder, run_script):
    kernel.ok(TABLE)
    stock = kernel.run(BAD_LOOKUP).panel
    assert "It brings back table" in stock and "run cells 1–3 again" in stock
    first = kernel.answer()

    follow_on = kernel.run("table = torch.nn.Embedding(100, 4).cuda()\nedited = True")
    assert "follows from an earlier one" in follow_on.panel and "Cell 3, line 1" in follow_on.panel
    assert kernel.answer() == first

    fixed = kernel.ok("%%diagnose\nassert edited\nprint(table(torch.tensor([77]).cuda()).shape)")
    assert fixed.text == "torch.Size([1, 4])\n" and "passed" in fixed.panel and "Restart" in fixed.panel
    assert "The earlier fault was" in fixed.panel and "30 rows" in fixed.panel

    kernel.ok("%nbdiag repro")
    assert "device-side assert" in run_script((folder / "nbdiag-repro.py").read_text()).stderr


@pytest.mark.gpu
@pytest.mark.forked(reruns=True)
def test_watch_can_be_turned_off_and_cpu_can_be_asked_for(kernel):
    kernel.ok(f"%nbdiag watch\n{TABLE}")
    assert "BadOperandError" in kernel.run(BAD_LOOKUP).error and kernel.answer()["restart_needed"] is False
    nan = kernel.run("roots = torch.tensor([-1.0, 4.0]).cuda().sqrt()\ntorch.multinomial(roots, 1)")
    assert "NaN born at" in nan.panel and "root of a negative number" in kernel.answer()["fixes"][0]["advice"]
    assert kernel.answer()["restart_needed"] is False
    kernel.ok("%nbdiag watch off")
    assert kernel.run(f"%%diagnose --cpu\n{BAD_LOOKUP}").tracebacks == 1
    answer = kernel.answer()
    assert (answer["rerun"]["device"], answer["facts"]["value"], answer["location"]["line"]) == ("cpu", 77, 2)
    assert "device-side assert" in kernel.run(BAD_LOOKUP).error and kernel.answer()["restart_needed"] is True
