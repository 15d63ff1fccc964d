"""The library that the loader loads. Its entry points have the header's own types, and call `entry.enter`."""

import re
import shutil
import subprocess

import toolkit

from polykern.adapters.level_zero.api import PROTOTYPES

SYMBOLS = [*PROTOTYPES, "zeEventHostSignal", "zeEventPoolDestroy", "zeCommandListGetDeviceHandle"]

# A collection or Ctrl-C would strike within a call, as neither does in a real driver, so both are put off.
HEAD = r"""
#include <level_zero/ze_ddi.h>
#include <type_traits>
extern "C" {
int Py_IsInitialized(), PyGILState_Ensure(), PyGC_Disable(), PyGC_Enable(), PyErr_ExceptionMatches(void*);
void PyGILState_Release(int), PyErr_Clear(), PyErr_Print(), PyErr_SetInterrupt(), Py_DecRef(void*);
void *PyImport_ImportModule(const char*), *PyObject_CallMethod(void*, const char*, const char*, ...);
long PyLong_AsLong(void*);
extern void* PyExc_KeyboardInterrupt;
}
static long python(const char* function, const char* symbol, const uint64_t* words, int count) {
    if (!Py_IsInitialized()) return ZE_RESULT_ERROR_UNINITIALIZED;
    int gil = PyGILState_Ensure(), collects = PyGC_Disable(), interrupted = 0;
    static void* entry;
    void* result;
    for (;; interrupted = 1, PyErr_Clear()) {
        if (!entry) entry = PyImport_ImportModule("ze_driver.entry");
        result = entry ? PyObject_CallMethod(entry, function, "sKii", symbol, words, count, !gil) : nullptr;
        if (result || !PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) break;
    }
    long status = result ? PyLong_AsLong(result) : (PyErr_Print(), (long)ZE_RESULT_ERROR_UNKNOWN);
    Py_DecRef(result);
    if (interrupted) PyErr_SetInterrupt();
    if (collects) PyGC_Enable();
    PyGILState_Release(gil);
    return status;
}
template <class T> static uint64_t word(T& value) {
    if constexpr (std::is_class_v<T>) return (uint64_t)&value;
    else return (uint64_t)value;
}
template <const char* symbol, class... A> static ze_result_t forward(A... arguments) {
    uint64_t words[] = {word(arguments)...};
    return (ze_result_t)python("enter", symbol, words, sizeof...(A));
}
#define OFFER(field, symbol) \
    static const char symbol##_name[] = #symbol; \
    if (python("offers", #symbol, nullptr, 0) == 1) table->field = forward<symbol##_name>;
"""


def _table(header, getter, kind):
    fields = re.search(rf"struct _{kind}\s*{{(.*?)}}", header, re.S)[1]
    offered = [
        f"OFFER({field}, ze{name})"
        for name, field in re.findall(r"ze_pfn(\w+)_t\s+(\w+);", fields)
        if f"ze{name}" in SYMBOLS
    ]
    return f"ze_result_t {getter}(ze_api_version_t, {kind}* table) {{ {' '.join(offered)} return {{}}; }}"


def build(path, include):
    header = (include / "level_zero/ze_ddi.h").read_text()
    getters = re.findall(r"^(zeGet\w+ProcAddrTable)\(.*?(\w+)\* pDdiTable", header, re.M | re.S)
    source = [HEAD, *(_table(header, *getter) for getter in getters)]
    for tools in "zet", "zes":  # The loader wants their tables too, which stay empty.
        names = re.findall(
            r"^(\w+ProcAddrTable)\(", (include / f"level_zero/{tools}_ddi.h").read_text(), re.M
        )
        source += [f'extern "C" int {name}(int, void*) {{ return 0; }}' for name in names]
    compiler = shutil.which("c++") or toolkit.missing("no C++ compiler is installed")
    command = [compiler, "-std=c++17", "-shared", "-fPIC", f"-I{include}", "-o", path, "-xc++", "-"]
    subprocess.run(command, input="\n".join(source), text=True, check=True)
