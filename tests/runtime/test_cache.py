"""The disk cache, the store under it, and the routines that share that store."""

import ctypes
import errno
import os
import shutil
import stat
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest

from polykern import store
from polykern.compiler.guards import all_of, at_least_zero
from polykern.compiler.plan import Plan, Site, Target, Variant
from polykern.errors import Location
from polykern.native import routines, toolchain
from polykern.native.builder import I32, Module
from polykern.runtime.cache import load_variants, store_variants
from polykern.spec import FaultKind, ImageFormat

TARGET = Target("cpu", "znver3", "+avx2", "x86_64-unknown-linux-gnu")
PLACE = Location("/données/π.py", 3, "π", "x[i] = 1\n", 0, 4, Location("b.py", 1, "g", "π()", 0, 3))
GUARD = all_of([at_least_zero([(2**70, (3, 4)), (-1, ())]), at_least_zero([(1, (9,))])])
SITES = (Site(FaultKind.INDEX, ("index ", " is out"), PLACE, (0,)),)
PLAN = Plan(ImageFormat.CPU_OBJECT, "k", "π", 2, 12, GUARD, SITES, 32, 10, True, (4, 8), 64)
VARIANTS = [
    Variant(b"\n\0\xff" * 100, PLAN),
    Variant(b"", PLAN._replace(local_size=None)),
    Variant(b"x", PLAN),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The folder of entries, in an empty cache that belongs to a one-file package."""
    (tmp_path / "package/part").mkdir(parents=True)
    (tmp_path / "package/part/code.py").write_text("a = 1")
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path / "caché with spaces"))
    monkeypatch.setattr(store, "_PACKAGE", str(tmp_path / "package"))
    monkeypatch.setattr(store, "_warned", False)
    store._fingerprint.cache_clear()
    yield Path(store.location())
    store._fingerprint.cache_clear()


def entries(folder):
    return [path for path in folder.iterdir() if path.name != "ledger"]


def assert_runs_uncached(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for digest in "ab":
            store_variants(digest, TARGET, VARIANTS)
            assert load_variants(digest, TARGET) == []
    (warning,) = caught
    assert reason in str(warning.message)
    assert "POLYKERN_CACHE_DIR" in str(warning.message)


def test_round_trip_in_one_private_file(folder):
    assert load_variants("a", TARGET) == []
    for variants in VARIANTS[:1], VARIANTS:
        store_variants("a", TARGET, variants)
        assert load_variants("a", TARGET) == variants
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *entries(folder))] == [0o700, 0o600]


def test_the_digest_the_whole_target_and_llvmlite_are_in_the_key(monkeypatch):
    store_variants("a", TARGET, VARIANTS)
    assert load_variants("b", TARGET) == []
    for field in Target._fields:
        assert load_variants("a", TARGET._replace(**{field: "other"})) == []
    monkeypatch.setattr("llvmlite.__version__", "99")
    assert load_variants("a", TARGET) == []


def test_an_edit_of_polykern_misses_even_if_size_and_time_stay(tmp_path, folder):
    store_variants("a", TARGET, VARIANTS)
    source = tmp_path / "package/part/code.py"
    status = source.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    source.write_text("a = 2")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    store_variants("made by a mix of two versions", TARGET, VARIANTS)
    assert len(entries(folder)) == 1
    store._fingerprint.cache_clear()
    assert load_variants("a", TARGET) == []


def test_a_damaged_entry_misses_and_is_replaced(folder):
    store_variants("other", TARGET, VARIANTS[:1])
    (other,) = entries(folder)
    store_variants("a", TARGET, VARIANTS)
    (entry,) = set(entries(folder)) - {other}
    whole = entry.read_bytes()
    for damaged in (
        b"",
        whole[:10],
        whole[:32],
        whole[:-1],
        whole[:-1] + b"?",
        whole + b"\0",
        other.read_bytes(),
    ):
        entry.write_bytes(damaged)
        assert load_variants("a", TARGET) == []
        store_variants("a", TARGET, VARIANTS)
        assert load_variants("a", TARGET) == VARIANTS


FILL = """
import os, sys
from polykern import store
store._PACKAGE, store.LIMIT_BYTES = sys.argv[1], 1 << 20
start, go = os.pipe()
children = []
for number in range(16):
    if (child := os.fork()) == 0:
        os.read(start, 1)
        for turn in range(60):
            store.write(bytes([number]) * 50_000, turn % 30)
            found = store.read((turn + number) % 30)
            assert found is None or found == found[:1] * 50_000
        sys.exit()
    children.append(child)
os.write(go, bytes(16))
assert not any(os.waitpid(child, 0)[1] for child in children)
"""


def test_sixteen_processes_fill_and_trim_one_empty_cache(tmp_path, folder):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FILL, tmp_path / "package"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert 0 < sum(store.read(key) is not None for key in range(30)) == len(entries(folder))


def test_the_least_recently_used_go_and_few_stores_scan(folder, monkeypatch):
    scans, listdir = [], os.listdir
    monkeypatch.setattr(store, "LIMIT_BYTES", 1 << 20)
    monkeypatch.setattr(os, "listdir", lambda path: scans.append(path) or listdir(path))
    (folder.parent).mkdir()
    (folder.parent / "not ours").write_text("kept")
    store.write(b"favourite", "favourite")
    for key in range(600):
        store.write(bytes(4000), key)
        assert store.read("favourite") == b"favourite"
        assert len(listdir(folder)) <= 256 + 1
    assert len(scans) < 20
    assert store.read(0) is None
    assert store.read(599) is not None
    assert (folder.parent / "not ours").exists()


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_a_folder_that_others_can_write_is_not_trusted(folder, mode):
    store_variants("a", TARGET, VARIANTS)
    folder.chmod(mode)
    assert_runs_uncached("another user can write")


def test_an_entry_that_others_can_write_is_a_miss(folder):
    store_variants("a", TARGET, VARIANTS)
    for entry in folder.iterdir():
        entry.chmod(0o666)
    assert load_variants("a", TARGET) == []
    store_variants("a", TARGET, VARIANTS)
    assert load_variants("a", TARGET) == VARIANTS


def test_another_users_folder_is_not_trusted(folder, monkeypatch):
    store_variants("a", TARGET, VARIANTS)
    user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: user)
    folder.rename(store.location())
    assert_runs_uncached("another user can write")


def test_a_link_in_place_of_the_folder_is_not_followed(folder, tmp_path):
    store_variants("a", TARGET, VARIANTS)
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")
    assert_runs_uncached(folder.name)


@pytest.fixture
def default_location(monkeypatch):
    for name in "POLYKERN_CACHE_DIR", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)


def test_the_default_is_under_home(default_location, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    store_variants("a", TARGET, VARIANTS)
    assert load_variants("a", TARGET) == VARIANTS
    assert Path(store.location()).is_relative_to(tmp_path / "home")


def test_a_home_in_which_nothing_can_be_made(default_location, tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, which stops even root")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert_runs_uncached("home")


def test_no_home_at_all(default_location, tmp_path, monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert_runs_uncached("no home folder")
    assert os.listdir(tmp_path) == ["package"]


def refuse(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSPC))
    assert_runs_uncached("No space left")
    assert entries(folder) == []


def test_a_read_only_cache_still_hits(monkeypatch):
    store_variants("a", TARGET, VARIANTS)
    for name in "mkdir", "utime":
        monkeypatch.setattr(os, name, refuse(errno.EROFS))
    assert load_variants("a", TARGET) == VARIANTS


def test_a_routine_is_generated_once_for_each_salt_and_host(folder, monkeypatch):
    generated = []

    def answer(number):
        def generate():
            generated.append(number)
            module = Module()
            module.function("answer", I32, []).ret(number)
            return module

        library = routines.load("answer", generate, ["answer"], str(number))
        return ctypes.CFUNCTYPE(ctypes.c_int32)(library["answer"])()

    def new_process():
        monkeypatch.setattr(routines, "_loaded", {})

    for _ in range(2):
        new_process()
        assert [answer(1), answer(2), answer(1)] == [1, 2, 1]
    shutil.rmtree(folder)
    assert answer(2) == 2
    assert generated == [1, 2]
    new_process()
    answer(1)
    triple = toolchain.host()[0]
    monkeypatch.setattr(toolchain, "host", lambda: (triple, "generic", ""))
    new_process()
    assert answer(1) == 1
    assert generated == [1, 2, 1, 1]
