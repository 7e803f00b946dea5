"""Take the manual's screenshots in a real JupyterLab: `tests/on-gpu .venv/bin/python -m docs.screenshots [FOLDER]`.

With a folder, it writes every theme, width and language there, for a look at the design.
The Chinese ones need a CJK font.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from playwright.sync_api import expect

from tests.browser.lab import Lab, open_lab

DOCS = Path(__file__).parent
QUICK_START = DOCS.parent / "notebooks" / "quickstart.ipynb"


def shoot(lab: Lab, index: int, path: Path) -> None:
    row = lab.cell(index).locator(".nbd-row")
    row.scroll_into_view_if_needed()
    lab.page.wait_for_timeout(1000)
    top, bottom = lab.panel(index).bounding_box(), row.bounding_box()
    height = bottom["y"] + bottom["height"] - top["y"]
    clip = {"x": top["x"] - 8, "y": top["y"] - 4, "width": top["width"] + 16, "height": height + 8}
    lab.page.screenshot(path=path, clip=clip)


def main(gallery: Path | None) -> None:
    notebook = nbformat.read(QUICK_START, as_version=4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"][:3]
    cells[0] += "\n%config NbDiag.try_budget = 200"
    last = len(cells) - 1
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "project")
        folder.mkdir()
        env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        with open_lab(folder, env) as lab:
            lab.page.set_viewport_size({"width": 1280, "height": 2400})
            lab.open(*cells)
            for index in range(len(cells)):
                lab.run(index)
            shoot(lab, last, (gallery or DOCS) / "panel.png")
            lab.button(last, "中文").click()
            expect(lab.panel(last)).to_contain_text("重启")
            shoot(lab, last, (gallery or DOCS) / "panel-zh.png")
            if not gallery:
                lab.press(last, "English")
                lab.press(last, re.compile(r"^Fix( 1)?$"))
                expect(lab.cell(last)).to_contain_text("Now run cell")
                lab.run(last)
                lab.cell(last).screenshot(path=DOCS / "going-on.png")
            else:
                lab.theme("Dark")
                shoot(lab, last, gallery / "dark-zh.png")
                lab.press(last, "English")
                lab.page.set_viewport_size({"width": 720, "height": 1400})
                shoot(lab, last, gallery / "dark-narrow.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
