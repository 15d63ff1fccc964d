"""What takes a process of its own: finding drivers, broken ones, forking, Ctrl-C and exit."""

import shutil
import subprocess
from pathlib import Path

import pytest
import toolkit
from opencl import drivers

import polykern as pk
from polykern.adapters.opencl import api, hardware
from polykern.runtime import devices
from polykern.spec import DeviceType, Feature

WHY = """
    try:
        pk.device("opencl:99")
    except pk.DeviceNotFoundError as error:
        print(error)
    print("found", *(device.backend for device in pk.devices("opencl:*;native_cpu:*")))
"""

# A driver with one platform and no device. Entry points beyond these three are null.
STUB = """
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <string.h>
cl_int clGetPlatformInfo(cl_platform_id p, cl_platform_info what, size_t room, void *answer, size_t *size) {
    const char *text = what == CL_PLATFORM_EXTENSIONS ? "cl_khr_icd" : "Stub";
    if (what == CL_PLATFORM_VERSION) text = VERSION;
    if (answer) strncpy(answer, text, room);
    if (size) *size = strlen(text) + 1;
    return CL_SUCCESS;
}
static cl_int info(cl_platform_id p, cl_platform_info what, size_t room, void *answer, size_t *size)
    __attribute__((alias("clGetPlatformInfo")));
static cl_int devices(cl_platform_id p, cl_device_type t, cl_uint room, cl_device_id *found, cl_uint *count) {
    if (count) *count = 0;
    return CL_DEVICE_NOT_FOUND;
}
static cl_icd_dispatch table = {.clGetPlatformInfo = info, .clGetDeviceIDs = devices}, *platform = &table;
static cl_int platforms(cl_uint room, cl_platform_id *found, cl_uint *count) {
    if (found) *found = (cl_platform_id)&platform;
    if (count) *count = 1;
    return CL_SUCCESS;
}
void *clGetExtensionFunctionAddress(const char *name) {
    if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return platforms;
    return !strcmp(name, "clGetPlatformInfo") ? info : 0;
}
"""


def library(path, source, *options):
    toolkit.system_header("CL/cl_icd.h", "opencl-c-headers")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-w", "-xc", "-", "-o", path, *options], input=source.encode(), check=True
    )
    return path


def test_broken_drivers_are_named_and_hide_no_other(use, script, tmp_path, monkeypatch):
    use("pocl")
    shutil.copy("/etc/OpenCL/vendors/pocl.icd", tmp_path)
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    named = {
        "absent": "/no/such/libvendor.so",
        "empty": "",
        "other": "libm.so.6",
        "old": library(tmp_path / "old.so", STUB, '-DVERSION="OpenCL 1.1 Stub"'),
        "idle": library(tmp_path / "idle.so", STUB, '-DVERSION="OpenCL 1.2 Stub"'),
    }
    for name, file in named.items():
        (tmp_path / f"{name}.icd").write_text(f"{file}\n")
    said = script(WHY, OCL_ICD_VENDORS=f"{tmp_path}/").stdout
    for expected in (
        "absent.icd is of no use: /no/such/libvendor.so is not installed",
        "empty.icd names no library",
        "libm.so.6 is no OpenCL driver",
        "'Stub' is too old: it has 'OpenCL 1.1 Stub', and OpenCL 1.2 is needed",
        "'Stub' finds no device",
        "found native_cpu opencl\n",
    ):
        assert expected in said, said


def test_no_driver_at_all(script, tmp_path):
    said = script(WHY, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="").stdout
    assert "opencl: no OpenCL driver is registered" in said and "found native_cpu\n" in said


def test_an_old_loader_names_what_it_lacks(script, tmp_path):
    lacking = "clEnqueueMarkerWithWaitList"
    library(
        tmp_path / "libOpenCL.so.1",
        "".join(f"void {name}() {{}}" for name in api.REQUIRED.keys() - {lacking}),
    )
    said = script(WHY, LD_LIBRARY_PATH=str(tmp_path)).stdout
    assert "too old" in said and lacking in said and "found native_cpu\n" in said


def test_child_processes_inherit_the_whole_list_of_drivers(script):
    source = "pk.devices('opencl'); os.system('echo $OCL_ICD_FILENAMES')"
    assert script(source, OCL_ICD_FILENAMES="libone.so:libtwo.so").stdout == "libone.so:libtwo.so\n"


def test_a_wrong_setting(script):
    said = script(WHY, POLYKERN_OPENCL_MEMORY="fast").stdout
    assert "POLYKERN_OPENCL_MEMORY must be one of usm, svm, buffers, not 'fast'" in said


def test_the_oclgrind_command_stands_in_for_the_loader(script):
    preloaded = Path(drivers.oclgrind()["OCL_ICD_VENDORS"]).with_name("liboclgrind-rt.so")
    source = "print(*(d.name for d in pk.devices('opencl')), pk.full(2, 3, device='opencl').numpy())"
    assert script(source, LD_PRELOAD=str(preloaded)).stdout == "Oclgrind Simulator [3 3]\n"


def test_a_gpu_then_the_host_then_opencls_cpu(use, monkeypatch):
    cpu = use("pocl")
    gpu = devices.Device("opencl", 1, cpu.info._replace(type=DeviceType.GPU), cpu._adapter)
    monkeypatch.setitem(devices._backends, "opencl", devices._Backend((cpu, gpu), ""))
    assert pk.devices("native_cpu:*;opencl:*") == [gpu, pk.device("cpu"), cpu]


def test_a_launch_on_the_host_loads_no_opencl(script):
    script(
        """
        from polykern.conformance.fixtures import increment
        increment.launch(1, pk.zeros(1, device="cpu"))
        assert "OpenCL" not in open("/proc/self/maps").read()
        assert "polykern.adapters.opencl" not in sys.modules
        """
    )


def test_float64_on_a_device_without_it(use, monkeypatch):
    use("pocl")
    monkeypatch.setitem(hardware._NEEDS, hardware.Ability.FLOAT64, {"cl_khr_fp64_that_it_lacks"})
    device = devices._discover("opencl").devices[0]
    assert Feature.FLOAT64 not in device.info.features

    @pk.kernel
    def halve(x):
        x[pk.global_id(0)] *= 0.5

    halve.launch(2, x := pk.full(2, 3, "float32", device=device))
    assert x.numpy().tolist() == [1.5, 1.5]
    with pytest.raises(pk.CompileError, match=r"(?s)float64.*\*= 0\.5"):
        halve.launch(2, pk.full(2, 3.0, device=device))


@pytest.mark.parametrize("opened", [False, True])
def test_a_forked_child_gets_an_error_and_keeps_the_host(use, script, opened):
    result = script(
        f"""
        from polykern.conformance.fixtures import increment
        device = pk.device("{use("pocl")}")
        x = {opened} and pk.zeros(4, device=device)
        device.wait() if {opened} else None  # No fork is safe while the driver's thread links a kernel.
        if not os.fork():
            try:
                increment.launch(4, x if {opened} else pk.zeros(4, device=device))
            except pk.Error as error:
                print(error)
            increment.launch(4, y := np.zeros(4))
            sys.exit(int(y[0]) + 6)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        assert pk.full(1, 2, device=device).item() == 2
        """
    )
    assert "forked" in result.stdout


@pytest.mark.parametrize("name, as_gpu", [*((name, False) for name in drivers.USUAL), ("pocl-buffers", True)])
def test_ctrl_c_interrupts_a_wait_and_the_process_ends(use, script, name, as_gpu):
    result = script(
        f"""
        import signal, threading
        @pk.kernel
        def spin(x):
            while pk.atomic_load(x, 0) == 0:
                pass
        device = pk.device("{use(name)}")
        if {as_gpu}:
            device._adapter._found[:] = (each._replace(runs_on_host=False) for each in device._adapter._found)
        x = pk.full(1, 1, np.int32, device=device)
        spin.launch(1, x)
        x.fill(0)
        x.device.wait()
        spin.launch(1, x)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            x.numpy()
        except KeyboardInterrupt:
            print("interrupted")
        """,
        POLYKERN_OPENCL_MEMORY=name.partition("-")[2],
    )
    assert (result.stdout, result.stderr) == ("interrupted\n", "")


@pytest.mark.parametrize("name", [*drivers.USUAL, "pocl-buffers"])
def test_exit_reports_a_fault_and_nothing_else(use, script, name):
    result = script(
        f"""
        from polykern.conformance.fixtures import gather, increment
        device = pk.device("{use(name)}")
        cycle = [device.queue(), device.queue().record(), pk.zeros(4, device=device, memory="host")]
        cycle.append(cycle)
        x = pk.zeros(4, device=device)
        increment.launch(4, x, queue=cycle[0])
        gather.launch(1, x, x, 9)
        """,
        POLYKERN_OPENCL_MEMORY=name.partition("-")[2],
    )
    assert result.stderr.startswith("polykern: a fault on opencl") and "Traceback" not in result.stderr
