import thunkwright as tw
from thunkwright.backends.shared import fingerprint


def fused(opcode, name):
    module = tw.parse(f"""
    body {{
      {name} = f32[8] parameter(0)
      ROOT result = f32[8] {opcode}({name}, {name})
    }}
    ENTRY main {{
      x = f32[8] parameter(0)
      ROOT y = f32[8] fusion(x), kind=kLoop, calls=body, backend_config="{{}}"
    }}""")
    return fingerprint(module.entry.root)


def test_names_do_not_tell_fusions_apart():
    assert fused("add", "a") == fused("add", "b")


def test_opcodes_reach_the_hash():
    # Colliding hashes make the search for a kernel to share quadratic.
    opcodes = "add", "multiply", "subtract", "maximum"
    assert len({hash(fused(opcode, "a")) for opcode in opcodes}) == len(opcodes)
