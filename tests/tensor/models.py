"""Model code, as people write it for NumPy."""

import math

import numpy as np


def layer(x, w, b):
    return np.maximum(x @ w + b, 0)


def mlp(x, *parameters):
    for w, b in zip(parameters[::2], parameters[1::2], strict=True):
        x = layer(x, w, b)
    return x


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


def log_softmax(x):
    x = x - np.max(x, -1)[..., None]
    return x - np.log(np.sum(np.exp(x), -1))[..., None]


def layer_norm(x, gain, bias):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def rms_norm(x, gain):
    return x * (np.mean(x * x, axis=-1, keepdims=True) + 1e-6) ** -0.5 * gain


def chain(x, b, gain, bias):
    return layer_norm(gelu(x + b), gain, bias)


def swiglu(x, gate, up, down):
    g = x @ gate
    return (g / (1 + np.exp(-g)) * (x @ up)) @ down


def attention(q, k, v, mask=None):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return softmax(scores if mask is None else np.where(mask, scores, -np.inf)) @ v


def normalized_last(q, k, v):
    e = np.exp((s := (q * 0.125) @ k.swapaxes(-1, -2)) - s.max(-1)[..., None])
    return e @ v / e.sum(-1, keepdims=True)


def self_attention(x, w_qkv, w_out, mask=None, heads=4):
    batch, length, _ = x.shape
    parts = np.split(x @ w_qkv, 3, axis=-1)
    q, k, v = (each.reshape(batch, length, heads, -1).transpose(0, 2, 1, 3) for each in parts)
    return attention(q, k, v, mask).transpose(0, 2, 1, 3).reshape(x.shape) @ w_out


def block(x, gain, bias, w_qkv, w_out, up, down):
    x = x + self_attention(layer_norm(x, gain, bias), w_qkv, w_out)
    return x + gelu(layer_norm(x, gain, bias) @ up) @ down
