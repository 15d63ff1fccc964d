import itertools

import pytest

import polykern as pk
from polykern.runtime import variants


@pytest.fixture
def bundled(tmp_path):
    """Builds and loads a bundle of the kernels given."""
    paths = (tmp_path / f"{number}.pkb" for number in itertools.count())

    def build(*kernels, targets=("cpu",)):
        pk.build_bundle({kernel.__name__: kernel for kernel in kernels}, path := next(paths), targets)
        return pk.load_bundle(path)

    return build


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """No kernel has been compiled before."""
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(variants, "_families", type(variants._families)())
