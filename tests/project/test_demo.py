"""The demo, on small pictures of every kind and on bad ones. It checks itself against NumPy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples import demo

ROOT = Path(__file__).parents[2]
NOISE = np.random.default_rng(0).integers(0, 256, (20, 37, 4), np.uint8)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, output="demo.png"):
        monkeypatch.setattr(sys, "argv", ["demo.py", *arguments])
        demo.main()
        with Image.open(output) as picture:
            return np.asarray(picture)

    return run


def test_the_default_picture_is_filtered_and_timed(run, capsys):
    small, cartoon = demo.landscape(160), run("--size", "160")
    assert cartoon.shape == (100, 160, 3)
    sky = np.s_[:10, 65:80]
    assert np.diff(cartoon[sky][..., 0] / 255).std() < np.diff(small[0][sky]).std() / 3
    assert (cartoon.max(2) < 30).any(), "there is no ink"
    printed = capsys.readouterr().out
    assert "polykern" in printed and "NumPy" in printed and "agree" in printed


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "CMYK", "I", "F"])
def test_every_mode_is_read(run, mode):
    Image.fromarray(NOISE[..., :3]).convert(mode).save("in.tiff")
    assert run("in.tiff").shape == (20, 37, 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparency_is_kept(run, mode):
    Image.fromarray(NOISE).convert(mode).save("in.png")
    assert np.array_equal(run("in.png")[..., 3], NOISE[..., 3])


@pytest.mark.parametrize("name", ["in.png", "in.tiff", "in.pgm"])
@pytest.mark.parametrize("shape", [(1, 1), (9, 40)])
def test_sixteen_bit_greys_keep_their_brightness(run, name, shape):
    Image.fromarray(np.full(shape, 100 * 257, np.uint16)).save(name)
    assert np.array_equal(run(name), np.full((*shape, 3), 100))


def test_a_rotated_photograph_comes_out_upright(run):
    stored = np.zeros((16, 48), np.uint8)
    stored[:, :24] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view, so that the left becomes the top
    Image.fromarray(stored).save("in.jpg", exif=exif)
    cartoon = run("in.jpg")
    assert cartoon.shape == (48, 16, 3)
    assert cartoon[:16].min() > 240 and cartoon[32:].max() < 15


@pytest.mark.parametrize(
    "name", ["missing.png", "two\nlines.png", "text.png", "empty.png", "cut.png", "folder"]
)
def test_a_bad_input_is_one_line(run, name):
    Image.fromarray(NOISE).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:1000])
    Path("text.png").write_text("no picture")
    Path("empty.png").touch()
    Path("folder").mkdir()
    with pytest.raises(SystemExit) as stop:
        run(name)
    assert repr(name) in stop.value.code and "\n" not in stop.value.code
    assert not Path("demo.png").exists()


@pytest.mark.parametrize("output", ["missing/out.png", "out.unknown"])
def test_a_bad_output_is_one_line(run, output):
    Image.fromarray(NOISE).save("in.png")
    with pytest.raises(SystemExit, match=f"cannot write '{output}'"):
        run("in.png", "--output", output)


@pytest.mark.parametrize("name", ["demo.png", "link.png"])
def test_the_input_is_never_overwritten(run, name):
    Image.fromarray(NOISE).save("demo.png")
    os.link("demo.png", "link.png")
    before = Path("demo.png").read_bytes()
    assert run(name, output="demo-2.png").shape == NOISE.shape
    with pytest.raises(SystemExit, match="will not write over the input"):
        run(name, "--output", "./demo.png")
    assert Path("demo.png").read_bytes() == before


@pytest.mark.parametrize("name", ["-é 'a' \"b\" #c; d*%.png", "$HOME $(shell touch ran) `touch ran` $(.png"])
def test_make_passes_the_path_as_text(tmp_path, name):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nexec "$REAL_PYTHON" "$@"\n')
    python.chmod(0o755)
    Image.fromarray(NOISE).save(tmp_path / name)
    command = ["make", "--assume-old=.venv/has-demo", "demo", f"IMAGE={name}"]
    environment = os.environ | {"REAL_PYTHON": sys.executable, "MAKEFLAGS": ""}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    with Image.open(tmp_path / "demo.png") as picture:
        assert picture.size == (37, 20)
    assert not (tmp_path / "ran").exists()
