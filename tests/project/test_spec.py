"""The numbers in `spec.py` are permanent. Add to this table; never change or remove a line of it."""

from enum import Enum

from polykern import spec

NUMBERS = {
    "Word": dict(FAULT_CLAIM=0, FAULT_RECORD=1, TAG=2, GLOBAL_SIZE=3, GROUP_ORIGIN=6, ARGUMENTS=9),
    "Record": dict(SITE=0, TAG=1, WORK_ITEM=2, VALUES=5, LENGTH=32),
    "FaultKind": dict(INDEX=1, OVERFLOW=2, ZERO_DIVISION=3, VALUE=4, ASSERTION=5, RACE=6)
    | dict(TYPE=7, RUNTIME=8, NOT_IMPLEMENTED=9, OTHER=10),
    "ImageFormat": dict(
        CPU_OBJECT=1,
        PTX=2,
        PYTHON=3,
        CUBIN=4,
        FATBIN=5,
        OPENCL_C=6,
        SPIRV=7,
        OPENCL_BINARY=8,
        LEVEL_ZERO_NATIVE=9,
        AMDGPU_OBJECT=10,
        AMDGPU_CODE_OBJECT=11,
        OFFLOAD_BUNDLE=12,
    ),
    "Passing": dict(POINTER=1, INTEGER=2, FLOAT=3, BYTES=4, LOCAL_MEMORY=5, OFFSET=6, TABLE=7),
    "MemoryKind": dict(DEVICE=1, HOST=2, SHARED=3),
    "Feature": dict(FLOAT64=1, SHARED_MEMORY=2, PREFETCH=4, CONCURRENT_QUEUES=8, NATIVE_HANDLES=16),
    "DeviceType": dict(CPU=1, GPU=2, FPGA=3),
}
RETIRED = set()  # "Enumeration.NAME": gone from spec.py, and kept above so that its number stays taken
LIMITS = dict(MAX_RANK=3, MAX_ARRAY_DIMENSIONS=12, MAX_WORDS=500, OPAQUE=1 << 60, OPAQUE_OFFSET_BITS=40)
VERSIONS = dict(BUNDLE_FORMAT=3, IMAGE_ABI=1)  # these only rise: see tests/bundles/test_format.py


def test_no_number_has_changed():
    found = {
        f"{enumeration}.{name}": member.value
        for enumeration, value in vars(spec).items()
        if isinstance(value, type) and issubclass(value, Enum)
        for name, member in value.__members__.items()
    }
    fixed = {f"{group}.{name}": n for group, numbers in NUMBERS.items() for name, n in numbers.items()}
    assert found == {name: number for name, number in fixed.items() if name not in RETIRED}
    assert {name: value for name, value in vars(spec).items() if type(value) is int} == LIMITS | VERSIONS


def test_no_number_is_reused():
    for numbers in NUMBERS.values():
        assert len(set(numbers.values())) == len(numbers)
