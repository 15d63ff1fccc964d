"""Adapters that other packages add by entry point."""

ENTRY_POINTS = """
[polykern.adapters]
absent = no_such_module:Adapter
Extra = polykern.adapters.mock:MockAdapter
native_cpu = no_such_module:Adapter
wrong = builtins:dict
"""


def test_outside_adapters(script, tmp_path):
    (package := tmp_path / "extra-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(ENTRY_POINTS)
    result = script(
        """
        from runtime.kernels import increment

        increment.launch(4, np.zeros(4))
        assert pk.device("cpu") is pk.device("!cuda:*;!hip:*;!level_zero:*;!opencl:*")
        assert pk.adapters.add_outside_backends.cache_info().misses == 0

        x = pk.zeros(4, device="EXTRA:1")
        increment.launch(4, x)
        print(x.device, x.numpy(), *pk.devices("!cuda:*;!hip:*;!level_zero:*;!opencl:*"))
        try:
            pk.device("absent:*;wrong:*")
        except pk.DeviceNotFoundError as error:
            print(error)
        """,
        ONEAPI_DEVICE_SELECTOR="",
    )
    found, _, absent, wrong = result.stdout.splitlines()
    assert found == "extra:1 [1. 1. 1. 1.] native_cpu:0 extra:0 extra:1"
    assert "absent: its adapter failed with ModuleNotFoundError" in absent
    assert "builtins:dict gave dict, which is no Adapter" in wrong
    assert script("print(pk.device())", ONEAPI_DEVICE_SELECTOR="extra:1").stdout == "extra:1\n"
