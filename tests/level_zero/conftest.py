import os
import subprocess
import sys

import pytest
from ze_driver import VIOLATION, installation


@pytest.fixture(scope="session")
def on_the_driver(tmp_path_factory):
    """Runs Python in a process that has the test driver, since a loader looks for drivers only once."""
    folder = tmp_path_factory.mktemp("level_zero")

    def run(*arguments, variables=(), **settings):
        environment = installation.environment(folder, **settings) | dict(variables)
        environment.pop("ONEAPI_DEVICE_SELECTOR", None)
        command = [sys.executable, *map(os.fspath, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and VIOLATION not in done.stderr, done.stdout + done.stderr
        return done

    return run
