"""A small neural network learns a picture: from a pixel's place to its colour.

A whole step of training, with the gradients and Adam, is one function of NumPy expressions under `pk.fuse`.
The result shows the picture, and beside it what the network draws.
"""

from itertools import pairwise

import numpy as np
from command_line import run

import polykern as pk

WIDTHS = 64, 64, 64, 3  # of the features, the hidden layers and the colour
DETAIL = 9.0  # the spread of the features' frequencies
RATE, MOMENTUM, MEMORY = 0.01, 0.9, 0.99  # Adam's


def activations(layers, x):
    """The input and each layer's output. The last is the colour."""
    outputs = [x]
    for w, b in layers[:-1]:
        outputs.append(np.maximum(outputs[-1] @ w + b, 0))
    w, b = layers[-1]
    return [*outputs, 1 / (1 + np.exp(-(outputs[-1] @ w + b)))]


def loss_and_gradients(layers, x, target):
    """The mean squared error, and its gradient for each layer's weights and bias."""
    *inputs, colour = activations(layers, x)
    error = colour - target
    slope, gradients = 2 / error.size * error * colour * (1 - colour), []
    for (w, _), given in zip(reversed(layers), reversed(inputs), strict=True):
        gradients.insert(0, (given.T @ slope, slope.sum(0)))
        slope = np.where(given > 0, slope @ w.T, 0)
    return np.mean(error**2), gradients


def adam(state, gradient, rate):
    value, mean, square = state
    mean = MOMENTUM * mean + (1 - MOMENTUM) * gradient
    square = MEMORY * square + (1 - MEMORY) * gradient**2
    return value - rate * mean / (np.sqrt(square) + 1e-8), mean, square


def layers_of(model):
    return [(w[0], b[0]) for w, b in model]


@pk.fuse
def train(model, x, target, rate):
    """The loss, and the model after one step."""
    loss, gradients = loss_and_gradients(layers_of(model), x, target)
    pairs = zip(model, gradients, strict=True)
    return loss, [(adam(w, dw, rate), adam(b, db, rate)) for (w, b), (dw, db) in pairs]


@pk.fuse
def predict(model, x):
    return activations(layers_of(model), x)[-1]


def problem(size, put):
    """A new model, each pixel's features, and its colour. `put` places an array."""
    generator = np.random.default_rng(0)
    places = np.indices((size, size)).reshape(2, -1).T / size * 2 - 1
    phases = places @ generator.normal(0, DETAIL, (2, WIDTHS[0] // 2))
    z = 1.3 * places @ [1j, 1]
    phase = np.angle((z**2 - 1) * (z - 0.6j) ** 2 * np.conj(z**2 + 0.4 + 0.7j))  # of a rational function
    shade = 0.85 + 0.15 * np.tanh(4 * np.sin(5 * phase))
    target = (0.5 + 0.45 * np.cos(phase[:, None] + [0, 2, 4])) * shade[:, None]

    def state(value):
        return put(value), put(0 * value), put(0 * value)

    shapes = pairwise(WIDTHS)
    model = [(state(generator.normal(0, (2 / m) ** 0.5, (m, n))), state(np.zeros(n))) for m, n in shapes]
    return model, put(np.hstack([np.sin(phases), np.cos(phases)])), put(target)


def fit(model, x, target, steps):
    for step in range(1, steps + 1):
        loss, model = train(model, x, target, RATE * (1 - MEMORY**step) ** 0.5 / (1 - MOMENTUM**step))
        if step in (1, steps):
            print(f"step {step}: the mean squared error is {loss.numpy():.5f}")
    return model


def draw(device, size, steps):
    model, x, target = problem(size, lambda array: pk.asarray(array, np.float32, device=device))
    drawn = predict(fit(model, x, target, steps), x)
    return np.hstack([colours.numpy().reshape(size, size, 3) for colours in (target, drawn)])


if __name__ == "__main__":
    run(draw, __doc__, size=(256, "pixels along each side"), steps=(200, "steps of training"))
