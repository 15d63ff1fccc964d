"""The format is permanent: what was stored still runs, and a damaged file gives an error."""

import copy
import json
import random
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from bundles import shipped
from bundles.bundling import altered, check_shipped

import polykern as pk
from polykern import spec
from polykern.compiler import build, plan, signature
from polykern.compiler.guards import Condition
from polykern.compiler.ir import serial_format, serial_reader, serial_writer
from polykern.compiler.ir.operations import OPERATIONS
from polykern.compiler.ir.text import render
from polykern.language.maths import FAMILIES
from polykern.runtime.bundles import container
from polykern.runtime.bundles.examples import examples_of

# A new format needs a file for sse2, neon and sm_70, with a kernel in shipped.py that uses what is new.
FORMATS = [Path(__file__).with_name(f"format_{number + 1}.pkb") for number in range(spec.BUNDLE_FORMAT)]
FORMAT_1 = FORMATS[0]
KERNELS = shipped.saxpy, shipped.mixture, shipped.reversed_sums, shipped.rare_types

# The operations of stored IR, by their shapes. Bundles hold these for ever: before you change a line, teach
# `serial_reader` to translate the old form. A new operation that the frontend emits goes here and in
# `serial_format`, and raises BUNDLE_FORMAT.
STORED = {
    "NN:N": "add sub mul min max",
    "N:N": "neg abs group_reduce group_scan subgroup_reduce subgroup_scan",
    "II:I": """exact_add exact_sub exact_mul saturating_add floor_divide modulo quotient mulhi shift_left
        shift_right""",
    "II:b": "mul_overflows below",
    "LL:L": "and or xor",
    "L:L": "not",
    "b:b": "rarely",
    "I:I": "popcount clz",
    "TT:b": "eq ne",
    "NN:b": "lt le",
    "bTT:T": "select",
    "?:T": "cast",
    "?:I": "to_integer to_half to_bfloat16",
    "?:N": "bitcast",
    "FF:F": "divide copysign",
    "F:F": "sqrt rsqrt floor ceil trunc rint",
    "FFF:F": "fma",
    "F?:?": "maths",
    "i:F": "from_half",
    "i:T": "load",
    "i?:v": "store",
    ":v": "allocate fence barrier",
    "iN:N": "atomic_add atomic_min atomic_max",
    "iI:I": "atomic_and atomic_or atomic_xor atomic_exchange",
    "iII:I": "atomic_cas",
    "i:I": "atomic_load",
    "ii:v": "atomic_store",
    "Ni:N": "group_broadcast shuffle",
    "b*:v": "check",
    "Tb*:T": "checked",
    "iiiiiii:T": "tile_load tile_factor",
    "?iiiiiii:v": "tile_store",
    "iii:I": "tile_index",
    "T:T": "tile_transpose",
    "Niii:N": "tile_reduce",
    "??iiiiiii:F": "tile_product",
}
MADE_ONLY_BY_PASSES = {"accumulate", "total", "machine"}


def test_no_operation_has_changed_unnoticed():
    shapes = {name: shape for shape, names in STORED.items() for name in names.split()}
    assert {name: op.shape for name, op in OPERATIONS.items() if name not in MADE_ONLY_BY_PASSES} == shapes
    assert serial_format.STORED.keys() == shapes.keys()
    assert serial_format.MATHS.keys() == {name for names in FAMILIES.values() for name in names}
    assert " ".join(serial_format.TYPES) == (
        "void bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64"
    )
    assert signature.Options._fields == ("strict", "fastmath", "boundscheck", "float_type")


def test_what_images_rely_on_has_not_changed_without_a_new_abi():
    """A field that is added to `Plan` with a default which suits old images needs no new ABI."""
    assert spec.IMAGE_ABI == 1
    stored = "format entry kernel_name rank words guard sites items_per_unit cost has_loops local_size"
    assert " ".join(plan.Plan._fields).startswith(f"{stored} scratch_bytes strides call")
    assert Condition._fields == ("kind", "terms", "parts", "modulus")
    assert plan.Site._fields == ("kind", "message", "location", "unsigned", "kernel")
    assert signature.ArrayWords.at(9, 2) == (9, 10, 11, range(12, 14), range(14, 16))
    assert list(map(signature.word_count, signature.PythonScalar)) == [1, 1, 1, 2, 4]


@pytest.mark.parametrize("path", FORMATS, ids=lambda path: path.stem)
def test_every_format_runs_from_its_images(path, device, cold):
    data = path.read_bytes()
    assert struct.unpack_from("<I", data, len(container.MAGIC)) == (FORMATS.index(path) + 1,)
    has_images = json.loads(container.unpack(data, "")[0])["abi"] == spec.IMAGE_ABI
    with pk.forbid_compiling(has_images and sys.platform == "linux"):
        check_shipped(pk.load_bundle(path), device)


@pytest.mark.parametrize("path", FORMATS, ids=lambda path: path.stem)
def test_every_format_runs_from_its_ir_when_the_abi_has_moved_on(path, device, tmp_path, cold):
    def change(index, sections):
        index["abi"] = 0
        for kernel in index["kernels"].values():
            kernel["signatures"][0]["images"] = "in a form that this release does not know"

    bundle = altered(path, tmp_path / "old.pkb", change)
    assert "for another release" in str(bundle)
    with pk.forbid_compiling(), pytest.raises(pk.CompileError, match="has no image"):
        check_shipped(bundle, device)
    check_shipped(bundle, device)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is not a polykern bundle"),
        (lambda data: b"\x7fELF" + data[4:], "is not a polykern bundle"),
        (lambda data: data[:5], "is truncated"),
        (lambda data: data[:30], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "is damaged"),
        (lambda data: data[:8] + struct.pack("<I", 0) + data[12:], "is damaged"),
        (lambda data: data[:8] + struct.pack("<I", 99) + data[12:], "of format 99.*upgrade polykern"),
        (lambda data: container.pack([]), "is damaged"),
        (lambda data: container.pack([b"[" * 100_000]), "is damaged"),
        (lambda data: container.pack([b'{"writer": 1, "abi": 1, "kernels": []}']), "is damaged"),
    ],
)
def test_a_bad_file_gives_a_clear_error(damage, message, tmp_path):
    (tmp_path / "bad.pkb").write_bytes(damage(FORMAT_1.read_bytes()))
    with pytest.raises(pk.BundleError, match=f"bad.pkb .*{message}"):
        pk.load_bundle(tmp_path / "bad.pkb")


@pytest.mark.parametrize("annotation", ["print(1)", ["class", "print"], ["numpy", "load"], ["union", ["1"]]])
def test_no_text_of_the_file_is_evaluated(annotation, tmp_path):
    def change(index, sections):
        index["kernels"]["saxpy"]["parameters"][0][1] = annotation

    with pytest.raises(pk.BundleError, match="is damaged"):
        altered(FORMAT_1, tmp_path / "bad.pkb", change)


@pytest.mark.parametrize("terms", [[[1, [499]]], [[1, [-1]]], [["print(1)", []]], []])
def test_a_guard_reads_only_the_words(terms, tmp_path):
    pk.build_bundle({"saxpy": shipped.saxpy}, tmp_path / "good.pkb", ["cpu"])

    def change(index, sections):
        number = index["kernels"]["saxpy"]["signatures"][0]["images"][0]["variants"][0][0]
        sections[number] = container.encoded(json.loads(sections[number]) | {"guard": ["sum", terms, [], 0]})

    bundle, x = altered(tmp_path / "good.pkb", tmp_path / "bad.pkb", change), np.ones(3, np.float32)
    with pytest.raises(pk.BundleError, match="is damaged"):
        bundle.saxpy.launch(3, x, x)


def written(kernel):
    trace = examples_of(kernel)[0].trace
    return trace, json.loads(json.dumps(serial_writer.write(trace.kernel, trace.signature)))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_ir_reads_back_as_it_was(kernel):
    trace, data = written(kernel)
    read = serial_reader.read(data, trace.signature)
    assert render(read, complete=True) == render(trace.kernel, complete=True)


def nested(depth):
    return [["if", 0, nested(depth - 1), []]] if depth else []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"body": [["total", "int32", [], None]]}, "unknown"),
        ({"body": [["neg", "int64", [999], None]]}, "item 999"),
        ({"body": [["jump", 0, []]]}, "item 0 of 0"),
        ({"body": [["barrier", "void", [], None]]}, "cannot take"),
        ({"body": nested(201)}, "nested more than 200"),
        ({"leaves": [["stride", 0, 1]]}, "item 1 of 1"),
        ({"leaves": [["argument", "int64", 2, 1]]}, "item 1 of 1"),
        ({"leaves": [["global_id", 1]]}, "item 1 of 1"),
        ({"buffers": [["x", "float32", "argument", 2]]}, "used as an array"),
        ({"buffers": [["x", "float32", "private", 1 << 40]]}, "too large"),
        ({"leaves": [["constant", "int32", 1]], "body": [["bitcast", "float64", [0], None]]}, "cannot take"),
        ({"leaves": [["constant", "int32", 1]], "body": [["sqrt", "int32", [0], None]]}, "has the types"),
    ],
)
def test_the_reader_refuses(change, message):
    trace, data = written(shipped.saxpy)
    with pytest.raises(ValueError, match=message):
        serial_reader.read(data | change, trace.signature)


def places(data):
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(item, list):
            yield from places(item)


def mutated(data, choose):
    """With one part replaced by another, or by something odd."""
    data = copy.deepcopy(data)
    everywhere = list(places(data))
    (holder, key), (other, its_key) = choose.sample(everywhere, 2)
    odd = choose.choice([None, -1, 1 << 70, 0.5, "", [], {}, True, "void", "bool", "float64", "uint8"])
    holder[key] = copy.deepcopy(other[its_key]) if choose.random() < 0.7 else odd
    return data


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_mutated_ir_is_refused_or_compiles(kernel):
    (trace, data), choose, accepted = written(kernel), random.Random(1), []
    for _ in range(150):
        try:
            accepted.append(serial_reader.read(mutated(data, choose), trace.signature))
        except ValueError:
            pass
    assert 0 < len(accepted) < 75
    for read in accepted[:5]:
        assert build.build(trace._replace(kernel=read), build.named_target("cpu"), None).image
