"""Users' names and strings stay text in all that polykern writes."""

import importlib.util
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import polykern as pk
from polykern.compiler import build
from polykern.runtime.bundles.examples import examples_of

ODD = "marker<b>&]]>\"'''*/ //\\\n#error }{0}%n%s$(x)`;\0\x1b\u2028\udc80π"
FILE = "marker \"'{0}%s*&<é\n.py"
SOURCE = f"""
import numpy as np
import polykern as pk

ODD = {ODD!r}
RECORD = np.dtype([(ODD, np.int32), ("b", np.int32)])

def helper(marker_σ):
    assert marker_σ < 9, {ODD!r}
    return marker_σ + 1

def kernel(marker_x, marker_records):
    i = pk.global_id(0)
    marker_private = pk.private_array(2, np.int32)
    marker_private[marker_x[i] & 1] = helper(marker_x[i])
    marker_records[i][ODD] = marker_private[0] + marker_private[1]

def printing(x):
    print({ODD!r}, x[0], f"{{ODD}}|{{x[0]:>3}}", sep=ODD, end=ODD)

def expression(marker_x, **named):
    return marker_x * named[ODD] + 1
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    (path := tmp_path_factory.mktemp("names") / FILE).write_text(SOURCE, "utf-8")
    found = importlib.util.spec_from_file_location("odd_names", path)
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    for function in module.helper, module.kernel, module.expression:
        function.__name__ = function.__qualname__ = ODD.replace("\0", "").replace("\udc80", "")
    module.kernel = pk.kernel(module.kernel)
    module.kernel.example(4, np.zeros(4, np.int32), np.zeros(4, module.RECORD))
    return module


@pytest.fixture(params=["cpu", "python"])
def queue(request):
    return pk.device(request.param).default_queue


def check(kernel, module, queue=None):
    x, records = np.arange(4, dtype=np.int32), np.zeros(4, module.RECORD)
    kernel.launch(4, x, records, queue=queue)
    assert records[ODD].tolist() == [1, 2, 3, 4]
    with pytest.raises(AssertionError) as caught:
        kernel.launch(4, x + 6, records, queue=queue)
    assert ODD in str(caught.value)


def test_in_faults(module, queue):
    check(module.kernel, module, queue)


def test_in_print(module, queue, monkeypatch):
    written = []
    monkeypatch.setattr("sys.stdout.write", written.append)
    pk.kernel(module.printing).launch(1, np.array([7]), queue=queue)
    assert "".join(written) == ODD.join([ODD, "7", f"{ODD}|  7", ""])


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "opencl", "opencl_cpu", "spirv"])
def test_in_images(module, target):
    image = build.build(examples_of(module.kernel)[0].trace, build.named_target(target), None).image
    assert not re.search(rb"marker\W", image)


def test_in_bundles(module, tmp_path):
    pk.build_bundle({"kernel": module.kernel}, tmp_path / "odd.pkb", ["cpu"])
    check(pk.load_bundle(tmp_path / "odd.pkb").kernel, module)


def test_in_fused_functions(module):
    assert pk.fuse(module.expression)(np.ones(3), **{ODD: np.full(3, 2.0)}).tolist() == [3, 3, 3]


def test_in_pictures(module):
    x, records = np.arange(4, dtype=np.int32), np.zeros(4, module.RECORD)
    with pk.device("cpu").default_queue.capture() as graph:
        for _ in range(2):
            module.kernel.launch(4, x, records)
    with pk.profile(show=False) as profile:
        graph.replay()
    assert records[ODD].tolist() == [1, 2, 3, 4]
    for picture in graph._repr_svg_(), profile.to_svg():
        root = ElementTree.fromstring(picture)
        assert ODD[:12] in "".join(root.itertext()) and root.find(".//{*}b") is None
    assert "<b>" not in graph.to_dot()
