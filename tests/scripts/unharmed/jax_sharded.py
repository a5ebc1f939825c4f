import hashlib

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_num_cpu_devices", 2)  # too late, if anything has computed


@jax.custom_vjp
def gate(x, w):
    return jnp.tanh(x + 1) * w


def gate_backward(saved, dy):
    x, w = saved
    return dy * w * (1 - jnp.tanh(x + 1) ** 2), (dy * jnp.tanh(x + 1)).sum(0)


def step(w, x):
    return w - 0.1 * jax.grad(lambda w: (gate(x * w * x.mean(0), w) ** 2).mean())(w)


gate.defvjp(lambda x, w: (gate(x, w), (x, w)), gate_backward)
with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))):
    x = jax.device_put(jax.random.normal(jax.random.key(0), (64, 32)), jax.P("rows"))
    w, step = jnp.linspace(-1, 1, 32), jax.jit(step, donate_argnums=0)
    for _ in range(4):
        w = step(w, x)
print(hashlib.sha256(np.asarray(w).tobytes()).hexdigest(), w.sharding)
