"""The distributions hold the whole package and work away from the checkout, as does a project built on it."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes
from importlib.util import find_spec
from pathlib import Path

import pytest
import toolkit
from project.pages import BLOCK, ROOT, TEXTS

import polykern as pk


def run(*command, cwd=None, **environment):
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(project, target, folder):
    if not find_spec("hatchling"):
        toolkit.missing("hatchling is not installed: pip install -e '.[test]'")
    run(sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder / target, cwd=project)
    [built] = (folder / target).iterdir()
    return built


def unpacked(sdist):
    with tarfile.open(sdist) as archive:
        archive.extractall(sdist.parent, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    return sdist.with_name(sdist.name.removesuffix(".tar.gz"))


def install(what, folder):
    """Gives the environment in which it is found first, with a cache of its own."""
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    run(sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", folder / "site", what)
    search = os.pathsep.join([str(folder / "site"), *sys.path])
    return {"PYTHONPATH": search, "POLYKERN_CACHE_DIR": str(folder / "cache")}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(ROOT, "wheel", tmp_path_factory.mktemp("built"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return unpacked(build(ROOT, "sdist", tmp_path_factory.mktemp("built")))


def test_the_wheel_is_pure_typed_and_described(wheel):
    assert wheel.name == f"polykern-{pk.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
        metadata = message_from_bytes(archive.read(f"polykern-{pk.__version__}.dist-info/METADATA"))
    modules = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src").rglob("*.py")}
    assert held == modules | {"polykern/py.typed"}
    assert metadata["Summary"] and metadata["Requires-Python"] and "# polykern" in metadata.get_payload()
    assert "Typing :: Typed" in metadata.get_all("Classifier")


def test_the_sdist_builds_the_same_wheel(wheel, sources, tmp_path):
    assert build(sources, "wheel", tmp_path).read_bytes() == wheel.read_bytes()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installation_runs_the_readmes_example_and_the_command(origin, request, tmp_path):
    if origin == "git":
        if not shutil.which("git"):
            toolkit.missing("git is not installed")
        clone = shutil.copytree(request.getfixturevalue("sources"), tmp_path / "clone")
        (clone / "PKG-INFO").unlink()
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in ["init"], ["add", "."], [*author, "commit", "-m", "All"]:
            run("git", *step, cwd=clone, GIT_CONFIG_GLOBAL=os.devnull)
    environment = install(
        f"git+{clone.as_uri()}" if origin == "git" else request.getfixturevalue("wheel"), tmp_path
    )

    example = BLOCK.search(TEXTS[ROOT / "README.md"])[1]
    (tmp_path / "first.py").write_text(example + "print(pk.__file__)\n", "utf-8")
    printed = run(sys.executable, "first.py", cwd=tmp_path, **environment)
    assert Path(printed.splitlines()[-1]) == tmp_path / "site/polykern/__init__.py"
    assert "native_cpu:0" in run(tmp_path / "site/bin/polykern", "devices", cwd=tmp_path, **environment)


def test_a_project_ships_a_bundle_in_its_wheel(tmp_path):
    sdist = build(ROOT / "examples/wheel_project", "sdist", tmp_path)
    wheel = build(unpacked(sdist), "wheel", tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {"brighten/__init__.py", "brighten/kernels.pkb"}
    program = (
        "import numpy as np, brighten\n"
        "image = np.arange(256, dtype=np.uint8).reshape(8, 32)\n"
        "for view in image, image.T, image[:3, ::-5]:\n"
        "    assert abs(brighten.brighten(view) - 255 * np.sqrt(view / 255)).max() < 0.501\n"
    )
    run(
        sys.executable, "-c", program, cwd=tmp_path, POLYKERN_FORBID_COMPILING="1", **install(wheel, tmp_path)
    )
