"""A real JupyterLab on loopback, and a notebook open in headless Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat
from playwright.sync_api import expect, sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
NO_NEWS = {"@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False}}


@contextmanager
def open_lab(folder, env):
    home, token = folder.parent / "jupyter", secrets.token_hex(16)
    for plugin, settings in NO_NEWS.items():
        (home / "settings" / plugin).parent.mkdir(parents=True)
        (home / "settings" / f"{plugin}.jupyterlab-settings").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    places = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    places |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "JUPYTERLAB_WORKSPACES_DIR": str(home / "spaces")}
    options = [f"--port={port}", "--ip=127.0.0.1", f"--IdentityProvider.token={token}", "--no-browser", "--allow-root"]
    options += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly", "--LabApp.news_url="]
    options += ["--LanguageServerManager.autodetect=False"]  # It would start node and npm.
    command = [sys.executable, "-m", "jupyterlab", *options]
    server = subprocess.Popen(command, cwd=folder, env={**env, **places}, stderr=subprocess.DEVNULL)
    try:
        _wait_for_port(port, server)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
            page = browser.new_page(viewport={"width": 1280, "height": 1400}, reduced_motion="reduce")
            page.set_default_timeout(120_000)
            expect.set_options(timeout=120_000)
            yield Lab(page, folder, f"http://127.0.0.1:{port}", token)
    finally:
        server.terminate()
        server.wait(60)


def _wait_for_port(port, server):
    for _ in range(1200):
        assert server.poll() is None, "JupyterLab did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError("JupyterLab did not listen")


class Lab:
    def __init__(self, page, folder, url, token):
        self.page, self.folder, self.url, self.token = page, folder, url, token
        self._notebook = ".jp-NotebookPanel"

    def write(self, name, *cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / name)

    def open(self, *cells):
        self.write("work.ipynb", *cells)
        self.page.goto(f"{self.url}/lab/tree/work.ipynb?token={self.token}")
        self.wait_until_idle()

    def switch_to(self, name, kernel=True):
        self.command("docmanager:open", path=name, kernelPreference={"shouldStart": kernel, "canStart": kernel})
        self._wait_for(f"window.jupyterapp.shell.currentWidget.context.path === '{name}'")
        self._notebook = "#" + self.page.evaluate("window.jupyterapp.shell.currentWidget.id")
        if kernel:
            self.wait_until_idle()

    def wait_until_idle(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self._wait_for(f"{kernel}?.status === 'idle' && {kernel}.connectionStatus === 'connected'")

    def _wait_for(self, expression):
        self.page.wait_for_function(expression, polling=100)  # By default it has every frame drawn, on the CPU.

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args); }", [name, arguments])

    def run(self, index, wait=True):
        self.page.evaluate(f"window.jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
        run = "window.jupyterapp.commands.execute('notebook:run-cell')"
        self.page.evaluate(f"() => {{ window.ran = false; {run}.then(() => {{ window.ran = true; }}); }}")
        if wait:
            self._wait_for("window.ran")

    def edit(self, index, source):
        cell = f"window.jupyterapp.shell.currentWidget.content.widgets[{index}]"
        self.page.evaluate(f"source => {cell}.model.sharedModel.setSource(source)", source)

    def restart(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_until_idle()

    def save(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")

    def cell(self, index):
        return self.page.locator(f"{self._notebook} .jp-CodeCell[data-windowed-list-index='{index}']")

    def panel(self, index):
        return self.cell(index).locator(".nbd-panel:visible")

    def button(self, index, label):
        return self.cell(index).get_by_role("button", name=label)

    def press(self, index, label):
        """After a pause, so that it is not taken for the second half of a double click."""
        self.page.wait_for_timeout(700)
        self.button(index, label).click()

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
