import jax
import jax.numpy as jnp


@jax.custom_jvp
def noisy(x, key):
    return jnp.sin(x) + jax.random.normal(key)


def logged(x, key):
    jax.debug.print("once: {}", x)
    return noisy(x, key)


noisy.defjvp(lambda xs, ds: (noisy(*xs), ds[0] * jnp.cos(xs[0])))
for transform in lambda f: f, jax.jit:
    for key in jax.random.key(0), jax.random.key(0, impl="rbg"), jax.random.PRNGKey(0):
        print(repr(transform(jax.value_and_grad(noisy))(0.3, key)))
jax.jit(jax.grad(logged))(0.5, key)
jax.effects_barrier()
