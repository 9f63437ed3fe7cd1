"""Builds a small transformer, compiles it, checks it against the interpreter and times it. `make demo` runs this."""

import argparse
import statistics
import time

import numpy as np

import thunkwright as tw
from thunkwright.ir import Builder, Computation, Module, Shape, ops
from thunkwright.ir.dtypes import F32, S32

TOKENS, WIDTH, HEADS, LAYERS, VOCABULARY = 128, 256, 8, 4, 1024


class Transformer:
    """A decoder with random weights, from tokens to logits. `arguments` holds one array for each parameter."""

    def __init__(self):
        self.b = b = Builder(Computation("transformer"))
        self.random = np.random.default_rng(0)
        self.arguments = [self.random.integers(0, VOCABULARY, TOKENS, np.int32)]
        tokens = b.parameter(Shape(S32, (TOKENS,)), "tokens")
        rows = ops.Gather(
            offset_dims=(1,),
            collapsed_slice_dims=(0,),
            start_index_map=(0,),
            index_vector_dim=1,
            slice_sizes=(1, WIDTH),
        )
        x = b.add(ops.Add(), b.add(rows, self.weights(VOCABULARY, WIDTH), tokens), self.weights(TOKENS, WIDTH))
        for _ in range(LAYERS):
            x = b.add(ops.Add(), x, self.attention(self.normalise(x)))
            x = b.add(ops.Add(), x, self.feed_forward(self.normalise(x)))
        b.computation.root = self.linear(self.normalise(x), VOCABULARY)
        self.module = Module("transformer", b.computation)

    def weights(self, rows, columns):
        self.arguments.append(self.random.normal(0, rows**-0.5, (rows, columns)).astype(np.float32))
        return self.b.parameter(Shape(F32, (rows, columns)), "weights")

    def linear(self, x, columns):
        return self.b.add(ops.Dot((1,), (0,)), x, self.weights(x.shape.dims[1], columns))

    def with_scalar(self, op, x, value):
        return self.b.add(op, x, self.b.full(x.shape, value))

    def along_rows(self, combine, x, initial):
        """Each element replaced by the reduction of its row."""
        last = x.shape.rank - 1
        return self.b.broadcast(self.b.reduce(x, combine, initial, [last]), x.shape.dims, range(last))

    def normalise(self, x):
        squares = self.along_rows(ops.Add(), self.b.add(ops.Multiply(), x, x), 0)
        mean = self.with_scalar(ops.Add(), self.with_scalar(ops.Multiply(), squares, 1 / WIDTH), 1e-6)
        return self.b.add(ops.Multiply(), x, self.b.add(ops.Rsqrt(), mean))

    def softmax(self, x):
        powers = self.b.add(ops.Exp(), self.b.add(ops.Subtract(), x, self.along_rows(ops.Maximum(), x, -np.inf)))
        return self.b.add(ops.Divide(), powers, self.along_rows(ops.Add(), powers, 0))

    def attention(self, x):
        b, size = self.b, WIDTH // HEADS
        q, k, v = (b.reshape(self.linear(x, WIDTH), (TOKENS, HEADS, size)) for _ in range(3))
        scores = self.with_scalar(ops.Multiply(), b.add(ops.Dot((2,), (2,), (1,), (1,)), q, k), size**-0.5)
        places = scores.shape.with_dtype(S32)
        is_past = b.add(ops.Compare("GE"), b.iota(places, 1), b.iota(places, 2))
        shares = self.softmax(b.add(ops.Select(), is_past, scores, b.full(scores.shape, -np.inf)))
        mixed = b.transpose(b.add(ops.Dot((2,), (0,), (0,), (1,)), shares, v), (1, 0, 2))
        return self.linear(b.reshape(mixed, (TOKENS, WIDTH)), WIDTH)

    def feed_forward(self, x):
        hidden = self.linear(x, 4 * WIDTH)
        return self.linear(self.b.add(ops.Multiply(), hidden, self.b.add(ops.Logistic(), hidden)), WIDTH)


def timed(call):
    start = time.perf_counter()
    return call(), 1e3 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--print", action="store_true", help="print the HLO text, and do nothing else")
    model = Transformer()
    if parser.parse_args().print:
        print(model.module)
        return
    print(f"{LAYERS} layers, {WIDTH} wide, on {TOKENS} tokens: {len(model.module.entry)} instructions")

    executable, compile_time = timed(lambda: tw.compile(model.module))
    print(
        f"compile  {compile_time:8.1f} ms, start-up included; a call needs {executable.temp_bytes:,} bytes of scratch"
    )

    oracle = tw.compile(model.module, backend="interpreter")
    expected, interpreter_time = timed(lambda: oracle(*model.arguments))
    logits = executable(*model.arguments)
    np.testing.assert_allclose(logits, expected, rtol=1e-3, atol=1e-3)
    print(f"check    the logits are within {np.abs(logits - expected).max():.1e} of the NumPy interpreter's")

    run_time = statistics.median(timed(lambda: executable(*model.arguments))[1] for _ in range(30))
    print(f"run      {run_time:8.2f} ms, {1e3 * TOKENS / run_time:,.0f} tokens a second")
    print(f"NumPy    {interpreter_time:8.2f} ms")


if __name__ == "__main__":
    main()
