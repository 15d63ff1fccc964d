import pickle

import pytest

import polykern as pk
from polykern import adapters


@pytest.fixture
def two_backends(fake, monkeypatch):
    """native_cpu and the two fake GPUs, whatever else the machine has."""
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "native_cpu:*;fake:*")


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, "native_cpu:0 fake:0 fake:1"),
        ("*:*", "native_cpu:0 fake:0 fake:1"),
        ("cpu", "native_cpu:0"),
        ("GPU", "fake:0 fake:1"),
        ("fake", "fake:0 fake:1"),
        ("FAKE:1", "fake:1"),
        ("fake:1,0,1", "fake:0 fake:1"),
        ("*:0", "native_cpu:0 fake:0"),
        ("*:cpu;fake:01", "native_cpu:0 fake:1"),
        ("*:*;!fake:0", "native_cpu:0 fake:1"),
        ("!*:cpu", "fake:0 fake:1"),
        ("!*:cpu;!fake:1", "fake:0"),
        ("fake:0;!fake:gpu", ""),
        ("fake:2", ""),
        ("*:fpga", ""),
        ("hip", ""),
        ("opencl:gpu;level_zero:*", ""),
        ("fake:0.0,0.*,*.*,0.0.0,0.0.*,0.*.*,*.*.*", ""),
        ("fake:*,*.*;!fake:0.*", "fake:0 fake:1"),
    ],
)
def test_selectors(two_backends, selector, expected):
    assert " ".join(map(str, pk.devices(selector))) == expected


@pytest.mark.parametrize(
    "selector",
    "|cdua|cdua:0|cuda:|:0|cuda:gpu:0|cuda:-1|cuda:0,|cuda:0;|cuda: 0|cuda:tpu|cuda:*.0|cuda:0.*.1"
    "|cuda:0.0.0.0|cuda:gpu.0|!cuda:0;hip:*|!!cuda:0|cuda;hip|cuda:٣|cuda:0\n|*".split("|"),
)
def test_malformed_selectors(selector):
    with pytest.raises(ValueError, match="malformed device selector") as caught:
        pk.devices(selector)
    assert isinstance(caught.value, pk.Error)


def test_a_selector_is_a_string():
    with pytest.raises(TypeError, match="string"):
        pk.device(0)


def test_the_environment_filters_everything(fake, monkeypatch):
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "fake:1")
    assert [str(device) for device in pk.devices()] == ["fake:1"]
    for selector in "cpu", "fake:0":
        with pytest.raises(pk.DeviceNotFoundError, match="excluded by ONEAPI_DEVICE_SELECTOR=fake:1"):
            pk.device(selector)
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "fake:")
    with pytest.raises(ValueError, match="malformed ONEAPI_DEVICE_SELECTOR"):
        pk.devices()


def test_a_backend_that_is_filtered_out_is_never_loaded(monkeypatch):
    monkeypatch.setitem(adapters.BACKENDS, "unwanted", lambda: pytest.fail("it was loaded"))
    monkeypatch.delenv("ONEAPI_DEVICE_SELECTOR", raising=False)
    assert pk.device("cpu") in pk.devices("!unwanted:*")
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "*:*;!unwanted:*")
    assert pk.devices() and not pk.devices("unwanted")


def test_each_backend_says_why_it_has_no_device(fake, monkeypatch):
    def broken():
        raise pk.DriverError("libbroken.so was not found")

    monkeypatch.setitem(adapters.BACKENDS, "broken", broken)
    with pytest.raises(pk.DeviceNotFoundError) as caught:
        pk.device("*:fpga")
    for reason in "broken: libbroken.so was not found", "fake: it has only fake:0 (GPU", "\n  hip: ":
        assert reason in str(caught.value)


def test_a_device_is_one_object(any_device):
    assert pk.device(str(any_device)) is any_device is pickle.loads(pickle.dumps(any_device))
    assert any_device.default_queue is any_device.default_queue
    assert any_device.queue().device is any_device
    assert any_device.name in repr(any_device)
