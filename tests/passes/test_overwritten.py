import jax.numpy as jnp
import pytest
from jax import lax
from support.native import agrees, whole_numbers

ROWS = whole_numbers(40, 500)


def undefined(executable):
    return sum(x.op.opcode == "custom-call" for x in executable.module.instructions())


@pytest.mark.parametrize("reverse", [False, True])
def test_the_results_of_a_scan_are_not_cleared_first(reverse):
    def sums(rows):
        return lax.scan(lambda total, row: (total + row, (total, total * row)), rows[0], rows, reverse=reverse)

    assert undefined(agrees(sums, ROWS)) == 2


@pytest.mark.parametrize(
    "step",
    [
        lambda i, out, rows: lax.dynamic_update_slice(out, rows[i][None, :400], (i, 0)),
        lambda i, out, rows: out.at[i // 2].set(rows[i]),
        lambda i, out, rows: out.at[i].set(out[39 - i] + rows[i]),
        lambda i, out, rows: lax.dynamic_update_slice(out, rows[i][None], (i + 1, 0)),
    ],
)
def test_first_values_that_can_be_seen_are_kept(step):
    def fill(rows):
        return lax.fori_loop(0, 40, lambda i, out: step(i, out, rows), jnp.ones_like(rows))

    assert not undefined(agrees(fill, ROWS))
