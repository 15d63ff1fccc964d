"""The wave example, at a small size."""

import sys

import numpy as np
import pytest
from PIL import Image

from examples import wave


def test_it_writes_an_animation(device, tmp_path, monkeypatch, capsys):
    output = tmp_path / "wave.gif"
    arguments = ["--size", "60", "--frames", "5", "--device", str(device), "--output", str(output)]
    monkeypatch.setattr(sys, "argv", ["wave.py", *arguments])
    wave.main()
    printed = capsys.readouterr().out
    assert "7 commands in 2 steps" in printed and "sees them: divergence" in printed
    with Image.open(output) as animation:
        assert (animation.n_frames, animation.size) == (5, (120, 60))


def test_the_graph_agrees_with_numpy(device):
    fields = wave.double_slit(60, device)
    pressure, vx, vy, exposure, kept = (field.numpy().astype(float) for field in fields)
    for _ in range(40):
        vx = (vx - wave.DT * np.diff(pressure, axis=1, append=pressure[:, -1:])) * kept
        vy = (vy - wave.DT * np.diff(pressure, axis=0, append=pressure[-1:])) * kept
        divergence = np.diff(vx, axis=1, prepend=vx[:, :1]) + np.diff(vy, axis=0, prepend=vy[:1])
        pressure = (pressure - wave.DT * divergence) * kept
        exposure += wave.DT * pressure**2
    wave.captured(fields).replay(40)
    assert fields.pressure.numpy() == pytest.approx(pressure, abs=1e-4)
    assert fields.exposure.numpy() == pytest.approx(exposure, abs=1e-4)
