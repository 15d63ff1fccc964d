"""The gallery's programs, at small sizes, against formulas, invariants and other libraries."""

import math
import re
import runpy
import sys
from pathlib import Path

import command_line
import fused_model
import nbody
import numpy as np
import path_tracer
import pytest
import scipy.sparse
import scipy.sparse.linalg
import sparse_solver
from path_tracer import Material
from PIL import Image
from vectors import Vec3

import polykern as pk

ROOT = Path(__file__).parents[2]
SMALL = {
    "path_tracer": ("--size 32 --samples 4", (32, 18)),
    "nbody": ("--size 50 --steps 10", (640, 360)),
    "sparse_solver": ("--size 32", (32, 18)),
    "fused_model": ("--size 16 --steps 2", (32, 16)),
}


@pytest.mark.parametrize("name", SMALL)
def test_each_writes_a_picture(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *SMALL[name][0].split()])
    runpy.run_path(str(ROOT / f"examples/gallery/{name}.py"), run_name="__main__")
    with Image.open(f"{name}.png") as picture:
        assert picture.size == SMALL[name][1] and np.asarray(picture).std() > 1


@pytest.mark.parametrize(
    "arguments", ["--size 0", "--device nothing", "--output out.unknown", "--output missing/out.png"]
)
def test_a_bad_option_is_a_short_error(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["program", *arguments.split()])
    with pytest.raises(SystemExit) as stop:
        command_line.run(lambda device, size: np.zeros((size, size, 3)), "Draws.", size=(4, "pixels"))
    assert arguments.split()[1] in f"{stop.value.code}{capsys.readouterr().err}"
    assert not any(tmp_path.iterdir())


def test_the_page_shows_small_pictures():
    shown = re.findall(r"!\[.*?\]\((.*?)\)", (ROOT / "docs/gallery.md").read_text("utf-8"))
    sizes = [(ROOT / "docs" / path).stat().st_size for path in shown]
    assert len(sizes) > len(SMALL) and max(sizes) < 60_000


def test_spheres_that_absorb_nothing_vanish_against_the_sky(device):
    scene = [(centre, radius, (1, 1, 1), kind) for centre, radius, _, kind in path_tracer.SCENE[:-1]]
    image = path_tracer.trace(device, scene, Vec3(0.25, 0.5, 1.0), (18, 32), 32) / (0.25, 0.5, 1)
    assert image.max() < 1.0001 and image.mean() > 0.998  # The few paths that go on too long are dark.


def test_a_floor_under_a_lamp_is_as_bright_as_lamberts_law_says(device):
    ground, lamp, radius = np.array([0, -300, 0]), np.array([1, 6, -2]), 3
    scene = [(ground, 300, (0.5, 0.5, 0.5), Material.MATTE), (lamp, radius, (4, 4, 4), Material.LAMP)]
    image = path_tracer.trace(device, scene, Vec3(0.0, 0.0, 0.0), (18, 32), 2000)[13:, :, 0]

    row, column = np.indices((18, 32))[:, 13:] + 0.5
    ray = np.stack([column - 16, 0.4 * 18 - row, 0 * row + 1.1 * 32], -1)
    ray /= np.linalg.norm(ray, axis=-1, keepdims=True)
    to_centre = ground - path_tracer.EYE
    distance = ray @ to_centre - np.sqrt((ray @ to_centre) ** 2 - to_centre @ to_centre + 300**2)
    point = distance[..., None] * ray + path_tracer.EYE
    away = np.linalg.norm(lamp - point, axis=-1)
    cosine = np.sum((point - ground) / 300 * (lamp - point), -1) / away
    expected = 0.5 * 4 * (radius / away) ** 2 * cosine
    np.testing.assert_allclose(image.mean(1), expected.mean(1), rtol=0.04)
    np.testing.assert_allclose(image.mean(), expected.mean(), rtol=0.015)


def test_glass_follows_snells_law():
    ray, up = Vec3(math.sin(1), -math.cos(1), 0), Vec3(0, 1, 0)
    sine = math.sin(1) / 1.5
    assert path_tracer.through_glass(ray, up, 1 / 1.5, 0.9) == pytest.approx(
        (sine, -math.sqrt(1 - sine**2), 0)
    )
    assert path_tracer.through_glass(ray, up, 1.5, 0.9) == pytest.approx((ray.x, -ray.y, 0))


@pytest.mark.parametrize("target", ["cuda", "gfx942", "spirv"])
def test_the_path_tracer_compiles_for_gpus_without_float64(target):
    arguments = (
        np.empty((2, 2, 3), np.float32),
        np.array(path_tracer.SCENE, path_tracer.SPHERE),
        path_tracer.SKY,
        1,
    )
    assert "float64:\n  none" in path_tracer.render.explain(*arguments, target=target)


def test_an_unknown_material_is_named(device):
    with pytest.raises(ValueError, match="sphere 0 has the unknown material 7"):
        path_tracer.trace(device, [((0, 1, 0), 2, (1, 1, 1), 7)], path_tracer.SKY, (18, 32), 1)


def test_the_bodies_keep_their_energy_and_momenta(device):
    def invariants(position, velocity, mass):
        squares = np.sum((position[:, None] - position) ** 2, -1) + nbody.SOFTENING**2
        potential = -np.triu(np.outer(mass, mass) / np.sqrt(squares), 1).sum()
        return (
            potential,
            mass @ np.sum(velocity**2, 1) / 2,
            mass @ velocity,
            mass @ np.cross(position, velocity),
        )

    bodies = nbody.encounter(device, 60)
    potential, kinetic, *momenta = invariants(*(array.numpy().astype(float) for array in bodies))
    nbody.advance(*bodies, 250)
    new_potential, new_kinetic, *new_momenta = invariants(*(array.numpy().astype(float) for array in bodies))
    assert new_kinetic > 1.5 * kinetic, "the galaxies have not fallen together"
    assert new_potential + new_kinetic == pytest.approx(potential + kinetic, rel=3e-3)
    np.testing.assert_allclose(new_momenta, momenta, atol=1e-4)


@pytest.mark.parametrize("size", [1, 60])
def test_each_temperature_is_the_mean_of_its_neighbours(device, size):
    heat = sparse_solver.plate(size)
    is_unknown = np.isnan(heat)
    x, _ = sparse_solver.solve(*sparse_solver.laplace(heat, device))
    heat[is_unknown] = x.numpy()
    mean = sum(np.roll(heat, shift, axis) for shift in (1, -1) for axis in (0, 1)) / 4
    np.testing.assert_allclose(heat[is_unknown], mean[is_unknown], atol=1e-7)


@pytest.mark.parametrize("density", [0, 0.05])
def test_the_solver_agrees_with_scipy(device, density):
    """The identity is solved exactly, in the first of many iterations."""
    factor = scipy.sparse.random(200, 200, density, random_state=0)
    matrix, b = (factor @ factor.T + scipy.sparse.identity(200)).tocsr(), np.arange(200.0)
    parts = (pk.asarray(part, device=device) for part in (matrix.data, matrix.indices, matrix.indptr))
    x, _ = sparse_solver.solve(sparse_solver.CSR(*parts), pk.asarray(b, device=device))
    np.testing.assert_allclose(x.numpy(), scipy.sparse.linalg.spsolve(matrix, b), atol=1e-4)


def test_the_gradients_are_those_of_the_loss():
    model, x, target = fused_model.problem(8, np.asarray)
    layers, generator = fused_model.layers_of(model), np.random.default_rng(1)
    _, gradients = fused_model.loss_and_gradients(layers, x, target)
    for n, layer in enumerate(layers):
        for k, value in enumerate(layer):
            change, losses = 1e-7 * generator.normal(size=value.shape), []
            for sign in 1, -2, 1:
                value += sign * change
                losses.append(fused_model.loss_and_gradients(layers, x, target)[0])
            assert (losses[0] - losses[1]) / 2 == pytest.approx(np.sum(gradients[n][k] * change), rel=1e-4)


def test_the_fused_step_is_numpys_and_the_model_learns(device):
    model, x, target = fused_model.problem(16, lambda array: pk.asarray(array, np.float32, device=device))
    loss, stepped = fused_model.train(model, x, target, 0.01)
    expected_loss, expected = fused_model.train.__wrapped__(*fused_model.problem(16, np.asarray), 0.01)
    assert loss.numpy() == pytest.approx(expected_loss, rel=1e-4)
    for layer, expected_layer in zip(stepped, expected, strict=True):
        for (_, mean, _), (_, expected_mean, _) in zip(layer, expected_layer, strict=True):
            np.testing.assert_allclose(mean.numpy(), expected_mean, atol=1e-3 * abs(expected_mean).max())
    drawn = fused_model.predict(fused_model.fit(model, x, target, 60), x)
    assert np.mean((drawn.numpy() - target.numpy()) ** 2) < expected_loss / 20
