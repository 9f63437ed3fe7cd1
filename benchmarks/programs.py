"""The benchmark programs. Each returns a JAX function and its seeded NumPy arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

Program = tuple[Callable[..., Any], tuple[Any, ...]]
PROGRAMS: dict[str, Callable[[], Program]] = {}
NEED_X64: set[str] = set()
_random = np.random.default_rng(0)


def program(x64: bool = False) -> Callable[[Callable[[], Program]], Callable[[], Program]]:
    def register(build: Callable[[], Program]) -> Callable[[], Program]:
        PROGRAMS[build.__name__] = build
        if x64:
            NEED_X64.add(build.__name__)
        return build

    return register


def noise(*dims: int, dtype: Any = np.float32, spread: float = 1.0) -> np.ndarray:
    return (_random.standard_normal(dims) * spread).astype(dtype)


def weights(*dims: int, fan_in: int = 0, dtype: Any = np.float32) -> np.ndarray:
    return noise(*dims, dtype=dtype, spread=(fan_in or dims[-1]) ** -0.5)


def labels(count: int, *dims: int) -> np.ndarray:
    return _random.integers(count, size=dims).astype(np.int32)


def _rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def _rotate(x):
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[-3])[:, None, None] * 1e-4 ** (jnp.arange(half) / half)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * jnp.cos(angle) - b * jnp.sin(angle), a * jnp.sin(angle) + b * jnp.cos(angle)], -1)


def _decoder_layer(x, layer):
    """Weights are stored as (outputs, inputs)."""
    q, k, v = ((_rms_norm(x) @ layer[name].T).reshape(*x.shape[:2], -1, 40) for name in "qkv")
    mixed = jax.nn.dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True)
    x += mixed.reshape(x.shape) @ layer["out"].T
    h = _rms_norm(x)
    return x + (jax.nn.silu(h @ layer["gate"].T) * (h @ layer["up"].T)) @ layer["down"].T, None


def _decoder_weights(layers, width, hidden):
    sizes = dict.fromkeys(["q", "k", "v", "out"], (width, width)) | dict.fromkeys(["gate", "up"], (hidden, width))
    return {name: weights(layers, *dims) for name, dims in (sizes | {"down": (width, hidden)}).items()}


@program()
def decoder_scanned():
    return lambda stack, x: lax.scan(_decoder_layer, x, stack)[0], (_decoder_weights(6, 480, 1300), noise(2, 100, 480))


@program()
def decoder_gradient():
    def loss(stack, x):
        return jnp.mean(lax.scan(_decoder_layer, x, stack)[0] ** 2)

    return jax.grad(loss), (_decoder_weights(3, 200, 520), noise(6, 90, 200))


@program()
def unet_channels_first_gradient():
    def loss(kernels, image):
        down = jax.nn.silu(lax.conv(image, kernels[0], (1, 1), "SAME"))
        deep = jax.nn.silu(lax.conv(down, kernels[1], (2, 2), "SAME"))
        up = lax.conv_transpose(deep, kernels[2], (2, 2), "SAME", dimension_numbers=("NCHW", "OIHW", "NCHW"))
        return jnp.mean(lax.conv(jnp.concatenate([down, up], 1), kernels[3], (1, 1), "SAME") ** 2)

    shapes = [(24, 3, 3, 3), (48, 24, 3, 3), (24, 48, 4, 4), (3, 48, 3, 3)]
    return jax.grad(loss), ([weights(*dims, fan_in=9 * dims[1]) for dims in shapes], noise(6, 3, 60, 60))


@program()
def separable_convolutions():
    def blocks(stack, x):
        for widen, spatial, narrow in stack:
            y = jax.nn.relu6(lax.conv(x, widen, (1, 1), "SAME"))
            y = lax.conv_general_dilated(y, spatial, (1, 1), "SAME", feature_group_count=len(spatial))
            x += lax.conv(jax.nn.hard_swish(y), narrow, (1, 1), "SAME")
        return x

    stack = [(weights(160, 40, 1, 1, fan_in=40), weights(160, 1, 5, 5, fan_in=25), weights(40, 160, 1, 1, fan_in=160))]
    return blocks, (stack * 3, noise(4, 40, 28, 28))


@program()
def gru_gradient():
    def loss(gates, candidate, sequence):
        def step(h, x):
            reset, update = jnp.split(jax.nn.sigmoid(jnp.hstack([x, h]) @ gates.T), 2, 1)
            h += update * (jnp.tanh(jnp.hstack([x, reset * h]) @ candidate.T) - h)
            return h, h.sum()

        return lax.scan(step, jnp.zeros((sequence.shape[1], 100)), sequence)[1].sum()

    return jax.grad(loss, (0, 1)), (weights(200, 130), weights(100, 130), noise(120, 10, 30))


@program()
def laplacian_of_network():
    def field(layers, point):
        for w in layers[:-1]:
            point = jnp.tanh(w @ point)
        return layers[-1] @ point

    def residual(layers, points):
        return jnp.mean(jax.vmap(lambda p: jnp.trace(jax.hessian(field, 1)(layers, p)))(points) ** 2)

    return jax.grad(residual), ([weights(50, 2), weights(50, 50), weights(50, 50), weights(50)], noise(1000, 2))


@program()
def embedding_gradient():
    def loss(users, items, who, what):
        return jnp.sum(jax.nn.softplus(-jnp.sum(users[who] * items[what], 1)))

    return jax.grad(loss, (0, 1)), (noise(30_000, 48), noise(5000, 48), labels(30_000, 60_000), labels(5000, 60_000))


@program(x64=True)
def pendulum_ensemble():
    def swing(state):
        def step(_, s):
            speed = s[:, 1] - 0.01 * (jnp.sin(s[:, 0]) + 0.1 * s[:, 1])
            return jnp.stack([s[:, 0] + 0.01 * speed, speed], 1)

        return lax.fori_loop(0, 2000, step, state)

    return swing, (noise(300, 2, dtype=np.float64),)


@program(x64=True)
def conjugate_gradients():
    def solve(source):
        def operator(u):
            edged = jnp.pad(u, 1)
            return 4.05 * u - edged[2:, 1:-1] - edged[:-2, 1:-1] - edged[1:-1, 2:] - edged[1:-1, :-2]

        return jax.scipy.sparse.linalg.cg(operator, source, tol=1e-10)[0]

    return solve, (noise(150, 150, dtype=np.float64),)


@program()
def wave_3d():
    def advance(field):
        def step(_, pair):
            now, before = pair
            around = sum(jnp.roll(now, shift, axis) for axis in range(3) for shift in (1, -1))
            return 1.4 * now - before + 0.1 * around, now

        return lax.fori_loop(0, 30, step, (field, field))[0]

    return advance, (noise(70, 70, 70),)


@program(x64=True)
def lennard_jones_forces():
    def energy(x):
        gap = x[:, None] - x
        gap -= 10 * jnp.round(gap / 10)
        inverse = 1 / (jnp.sum(gap**2, -1) + 0.5) ** 3
        return jnp.sum(inverse * inverse - inverse)

    return jax.grad(energy), (noise(700, 3, dtype=np.float64, spread=3),)


@program()
def hidden_markov_model():
    def likelihood(transitions, emissions, seen):
        def step(belief, symbol):
            return jax.nn.logsumexp(belief[:, None] + transitions, 0) + emissions[:, symbol], None

        return lax.scan(step, jnp.zeros(len(transitions)), seen)[0]

    return likelihood, (noise(24, 24), noise(24, 50), labels(50, 3000))


@program()
def metropolis_lattice():
    def sweep(key, spins):
        def step(spins, key):
            near = sum(jnp.roll(spins, shift, axis) for axis in (0, 1) for shift in (1, -1))
            flips = jax.random.randint(key, spins.shape, 0, 16) > 8 + 2 * (spins * near).astype(jnp.int32)
            return jnp.where(flips, -spins, spins), None

        return lax.scan(step, spins, jax.random.split(key, 20))[0]

    return sweep, (np.array([1, 2], np.uint32), (2 * labels(2, 250, 250) - 1).astype(np.int8))


@program()
def nearest_neighbours():
    return lambda x, y: lax.top_k(-jnp.abs(x[:, None] - y).sum(-1), 8)[0], (noise(300, 20), noise(4000, 20))


@program()
def split_step_fourier():
    def evolve(wave, phase):
        def step(_, wave):
            return jnp.fft.ifft2(jnp.fft.fft2(wave * jnp.exp(0.01j * jnp.abs(wave) ** 2)) * phase)

        return lax.fori_loop(0, 10, step, wave)

    return evolve, (noise(192, 192, dtype=np.complex64), np.exp(1j * noise(192, 192)))


@program()
def quantum_gates():
    def circuit(state, gate):
        for qubit in range(state.ndim):
            state = jnp.moveaxis(jnp.tensordot(gate, state, (1, qubit)), 0, qubit)
        return state

    return circuit, (noise(*[2] * 18, dtype=np.complex64), (weights(2, 2) + 1j * weights(2, 2)))


@program()
def matmul_transposed():
    return lambda a, b: a.T @ b.T, (noise(900, 1100), noise(700, 900))


@program()
def matmul_int8():
    operands = (labels(100, *dims).astype(np.int8) for dims in ((500, 1000), (1000, 1200)))
    return lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.int32), tuple(operands)


@program()
def matmul_complex():
    return jnp.matmul, (noise(400, 500, dtype=np.complex64), noise(500, 450, dtype=np.complex64))


@program()
def mlp_bfloat16():
    shapes = [(200, 700), (700, 1500), (1500, 700)]
    return lambda x, up, down: jax.nn.gelu(x @ up) @ down, tuple(weights(*s, dtype=ml_dtypes.bfloat16) for s in shapes)


@program()
def small_rotations():
    return lambda r, v: jnp.einsum("nij,njk,nk->ni", r, r, v), (noise(100_000, 3, 3), noise(100_000, 3))


@program()
def attention_gradient():
    def loss(q, k, v):
        return jnp.sum(jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k) / 7), v) ** 2)

    return jax.grad(loss, (0, 1, 2)), tuple(noise(6, 600, 48) for _ in range(3))


@program()
def softmax_down_columns():
    return lambda x: jax.nn.log_softmax(x, 0), (noise(1500, 1100),)


@program()
def group_norm_gradient():
    def loss(x, scale):
        groups = x.reshape(*x.shape[:3], 8, -1)
        return jnp.sum(jax.nn.standardize(groups, (1, 2, 4)).reshape(x.shape) ** 3 * scale)

    return jax.grad(loss, (0, 1)), (noise(10, 40, 40, 96), noise(96))


@program()
def image_filter():
    def blur(image, taps):
        smooth = jax.vmap(lambda plane: jax.scipy.signal.convolve2d(plane, taps, "same"), 2, 2)(image / 255)
        return smooth @ jnp.array([0.3, 0.6, 0.1])

    return blur, (labels(256, 600, 800, 3).astype(np.uint8), noise(5, 5))


@program()
def histogram_and_median():
    return lambda x: (jnp.histogram(x, 64, (-4, 4))[0], jnp.median(x, 1)), (noise(300, 1001),)


@program()
def running_maximum():
    return lambda x: lax.cummax(x, 1, reverse=True) - lax.associative_scan(jnp.add, x, axis=1), (noise(100, 10_000),)


@program()
def small_call():
    return lambda x, w: jnp.tanh(w @ x).sum(), (noise(10), noise(10, 10))
