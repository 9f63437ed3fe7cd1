from thunkwright import analysis, text

MODULE = """
ENTRY main {
  x = f32[2,3] parameter(0)
  w = f32[3,4] parameter(1)
  y = f32[2,4] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  boxed = (f32[2,4]) tuple(y)
  a = f32[2,3] negate(x)
  b = f32[3,4] negate(w), control-predecessors={a}
  unboxed = f32[2,4] get-tuple-element(boxed), index=0
  ROOT z = f32[2,4] tanh(unboxed)
}"""


def parsed():
    entry = text.parse(MODULE).entry
    return entry, {instr.name: instr for instr in entry.instructions}


def test_reachability_follows_operands_and_control_edges():
    entry, i = parsed()
    paths = analysis.Reachability(entry)
    assert paths.reaches(i["x"], i["z"]) and paths.reaches(i["x"], i["b"]) and not paths.reaches(i["z"], i["x"])
    assert paths.are_independent(i["y"], i["b"]) and not paths.are_independent(i["b"], i["a"])


def test_a_value_lives_as_long_as_its_views():
    entry, i = parsed()
    ranges = analysis.live_ranges(entry)
    assert [ranges[i[name]] for name in "wya"] == [(0, 7), (2, 7), (4, 4)]
    assert analysis.peak_bytes(entry) == 4 * (6 + 12 + 8 + 12)


def test_cost():
    entry, i = parsed()
    assert analysis.instr_cost(i["y"]) == (2 * 2 * 3 * 4, 4 * (6 + 12 + 8))
    assert analysis.computation_cost(entry).flops == 48 + 6 + 12 + 8
