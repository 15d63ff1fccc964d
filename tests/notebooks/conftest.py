"""A real Jupyter kernel, which the tests of a module share."""

import os
import re
import tempfile
import textwrap
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import toolkit

PATIENCE = 300  # seconds


class Cell(NamedTuple):
    printed: str
    shown: list  # for each object displayed, its forms by media type
    error: str  # the traceback, without colours


class Notebook:
    def __init__(self, manager, client, folder):
        self.manager, self.client, self.folder = manager, client, folder

    def attempt(self, code):
        printed, shown, errors = [], [], []

        def receive(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                printed.append(content["text"])
            shown.extend([content["data"]] if "data" in content else [])
            errors.extend(content.get("traceback", []))

        self.client.execute_interactive(
            textwrap.dedent(code), output_hook=receive, timeout=PATIENCE, stop_on_error=False
        )
        return Cell("".join(printed), shown, re.sub(r"\x1b\[[\d;]*m", "", "\n".join(errors)))

    def run(self, code):
        cell = self.attempt(code)
        assert not cell.error, cell.error
        return cell

    def value(self, code):
        return self.run(code).shown[-1]["text/plain"]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    if not find_spec("ipykernel"):
        toolkit.missing("ipykernel is not installed: pip install -e '.[test]'")
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import KernelManager

    folder = tmp_path_factory.mktemp("notebook")
    with tempfile.TemporaryDirectory() as sockets:  # A socket's path must be short.
        manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # so it is this Python
            transport="ipc",
            ip=os.path.join(sockets, "kernel"),
            connection_file=os.path.join(sockets, "kernel.json"),
        )
        settings = {"IPYTHONDIR": str(folder / "ipython"), "PYTHONDONTWRITEBYTECODE": "1"}
        manager.start_kernel(cwd=folder, env=os.environ | settings)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(PATIENCE)
            found = Notebook(manager, client, folder)
            found.run("import numpy as np\nimport polykern as pk\nx = np.zeros(2, int)")
            yield found
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
