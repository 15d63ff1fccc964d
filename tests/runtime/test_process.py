"""What takes a process of its own: importing, the first launch, forking and exit."""

import pytest
import toolkit
from opencl import drivers

FAKE = """
    from runtime.fake import FakeAdapter
    from runtime.kernels import gather, increment
    pk.adapters.BACKENDS["fake"] = FakeAdapter
"""


def test_importing_loads_no_driver_and_no_compiler(script):
    script(
        """
        unwanted = ("llvmlite", "torch", "polykern.adapters.cuda", "polykern.compiler.frontend")
        assert not [name for name in sys.modules if name.startswith(unwanted)]
        """,
        ONEAPI_DEVICE_SELECTOR="malformed",
    )


def test_the_first_result_waits_for_no_launcher_and_a_warm_one_for_no_pass(script, tmp_path):
    source = """
        from runtime.kernels import increment
        launch, x = increment.launch, np.zeros(4)
        launch(4, x)
        assert "polykern.runtime.launcher.recipe" not in sys.modules
        launch(4, x)
        type(increment._dispatcher)._launch = None  # The saved `launch` has no need of Python now.
        launch(4, x)
        print(x[0], *(f"polykern.{m}" in sys.modules for m in ("compiler.build", "runtime.launcher.routine")))
    """
    printed = [script(source, POLYKERN_CACHE_DIR=str(tmp_path / "cache")).stdout for _ in range(2)]
    assert printed == ["3.0 True True\n", "3.0 False False\n"]


def test_a_clean_exit_with_things_left_in_globals_and_cycles(script, any_device):
    result = script(
        FAKE
        + f"""
    device = pk.device("{any_device}")
    queue, x = device.queue(), pk.zeros(4, device=device)
    cycle = [device.queue(), pk.empty(9, device=device), queue.record(), x.__dlpack__(), increment.launch]
    cycle.append(cycle)
    sys.kept = [pk.asarray(x, memory="host"), queue.record(), cycle]
    for _ in range(3):
        increment.launch(4, x, queue=queue)
    """
    )
    assert result.stderr == ""


def test_a_fault_that_is_never_raised_is_reported_at_exit(script, async_device):
    result = script(
        FAKE
        + f"""
    device = pk.device("{async_device}")
    gather.launch(4, pk.empty(4, device=device), pk.empty(4, device=device), 77, queue=device.queue())
    device.release_memory()
    device.queue()
    """
    )
    assert result.stderr.count("never raised") == 1
    assert "77" in result.stderr and "kernels.py" in result.stderr


def test_after_fork_the_cpu_works_and_an_inherited_driver_raises(script, async_device):
    result = script(
        FAKE
        + f"""
    device = pk.device("{async_device}")
    queue, x, host = device.queue(), pk.zeros(4, device=device), np.zeros(1 << 20)
    pinned, event = pk.zeros(4, device=device, memory="host"), queue.record()
    for _ in range(3):
        increment.launch(4, x)
        increment.launch(host.size, host)
    if os.fork() == 0:
        increment.launch(host.size, host)
        increment.launch(4, pk.zeros(4, np.int32))
        calls = [lambda: increment.launch(4, x), x.numpy, queue.wait, event.wait, device.queue]
        calls += [lambda: np.asarray(pinned), lambda: pk.empty(4, device=device), lambda: x.fill(1)]
        for call in calls:
            try:
                call()
            except pk.Error as error:
                assert "fork" in str(error)
            else:
                sys.exit("it did not raise")
        del x, queue, event, pinned
        print(host[-1])
        sys.exit()
    assert os.wait()[1] == 0
    print(x.numpy()[0], host[-1])
    """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert (result.stdout, result.stderr) == ("4.0\n3.0 3.0\n", "")


@pytest.mark.parametrize("library", ["numba", "torch", "triton", "pocl"])
@pytest.mark.parametrize("first", [True, False])
def test_beside_libraries_with_their_own_llvm(script, tmp_path, library, first):
    if library == "pocl":
        other = f"increment.launch(1, pk.zeros(1, device={str(drivers.find('pocl'))!r}))"
    elif library == "triton":
        other = f"sys.path.append({str(toolkit.triton())!r}); import triton._C.libtriton as t"
        other += "; t.llvm.init_targets()"
    else:
        pytest.importorskip(library)
        other = {
            "numba": "import numba; assert numba.njit(lambda x: x + 1)(1) == 2",
            "torch": "import torch; assert torch.ones(2).sum() == 2",
        }[library]
    script(
        f"""
        from runtime.kernels import increment
        {other if first else ""}
        increment.launch(4, x := np.zeros(4))
        {other}
        for _ in range(2):
            increment.launch(4, x)
        assert x[0] == 3
        """,
        POLYKERN_CACHE_DIR=str(tmp_path / "cache"),
    )


def test_ctrl_c_stops_an_endless_kernel_in_python_and_native_launches(script):
    result = script(
        """
        import signal

        @pk.kernel
        def spin(x, step):
            n = np.uint32(1)
            while n != 0:
                n += step
                x[0] = n

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x = np.zeros(1, np.uint32)
        for _ in range(2):
            spin.launch(1, x, np.uint32(2**32 - 1))
        for launch in spin.launch, spin._dispatcher:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                launch(1, x, np.uint32(2))
            except KeyboardInterrupt:
                print("stopped")
        """
    )
    assert result.stdout == "stopped\n" * 2
