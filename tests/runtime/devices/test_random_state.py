import pytest

import thunkwright as tw

DRAW = """HloModule m, replica_count=4
ENTRY e {
  low = f32[] constant(0)
  high = f32[] constant(1)
  ROOT r = f32[8] rng(low, high), distribution=rng_uniform
}"""


def two_runs(backend):
    exe = tw.compile(DRAW, backend)
    return [x.tobytes() for _ in range(2) for x in exe.run_replicated([()] * 4)]


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_each_device_draws_its_own_numbers_whichever_comes_first(backend):
    expected = two_runs("interpreter")
    assert len(set(expected)) == 8
    assert all(two_runs(backend) == expected for _ in range(5))
    assert tw.compile(DRAW, backend)().tobytes() == expected[0]
