"""Trains with three custom functions. The first argument names the one to get wrong."""

import sys
from functools import partial

import jax
import jax.numpy as jnp

FAULT = sys.argv[1] if len(sys.argv) > 1 else ""


@jax.custom_vjp
def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def swiglu_backward(saved, dy):
    gate, up = saved
    s = jax.nn.sigmoid(gate)
    slope = s if FAULT == "swiglu" else s * (1 + gate * (1 - s))
    return dy * up * slope, dy * gate * s


swiglu.defvjp(lambda gate, up: (swiglu(gate, up), (gate, up)), swiglu_backward)


@jax.custom_vjp
def noisy(x, key):
    return x * jax.random.uniform(key, x.shape, jnp.float32, 0.5, 1.5)


def noisy_backward(key, dy):
    return noisy(dy, jax.random.fold_in(key, 1) if FAULT == "noisy" else key), None


noisy.defvjp(lambda x, key: (noisy(x, key), key), noisy_backward)


@partial(jax.custom_jvp, nondiff_argnums=[1])
def soft_cap(x, cap):
    return cap * jnp.tanh(x / cap)


@soft_cap.defjvp
def soft_cap_jvp(cap, primals, tangents):
    y = soft_cap(*primals, cap)
    slip = 1.01 if FAULT == "soft_cap" and len(y) % 4 else 1
    return y, slip * tangents[0] * (1 - (y / cap) ** 2)


def block(x, layer):
    up, down, key = layer
    return x + noisy(swiglu(*jnp.split(x @ up, 2, -1)) @ down, key), None


def loss(weights, x, key):
    h, _ = jax.lax.scan(block, x, (*weights, jax.random.split(key)))
    return jax.nn.relu(soft_cap(h, 2.0)).mean()


@jax.jit
def update(weights, x, key):
    value, gradients = jax.value_and_grad(loss)(weights, x, key)
    return value, jax.tree.map(lambda w, dw: w - 0.1 * dw, weights, gradients)


keys = jax.random.split(jax.random.key(0), 9)
weights = jax.random.normal(keys[6], (2, 8, 24)) / 3, jax.random.normal(keys[7], (2, 12, 8)) / 3
data = jax.random.normal(keys[8], (22, 8))
for step, start in enumerate(2 * [0, 8, 16]):
    value, weights = update(weights, data[start : start + 8], keys[step])
    print("step", step, round(float(value), 4))
