import pytest

import polykern as pk


@pytest.fixture
def run():
    """Launches a plain function as a kernel on the python device."""

    def launch(function, size, *arguments, local_size=None, **options):
        queue = pk.device("python").default_queue
        pk.kernel(function, **options).launch(size, *arguments, local_size=local_size, queue=queue)

    return launch
