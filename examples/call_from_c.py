"""Exports the transformer of `transformer.py`, runs it from `call_from_c.c`, and compares the bits. It needs `cc`."""

import subprocess
import tempfile
from pathlib import Path

from transformer import Transformer

import thunkwright as tw
from thunkwright.tools.export import export

model = Transformer()
with tempfile.TemporaryDirectory() as folder:
    library, header = export(model.module, Path(folder, "libmodel.so"))
    source, program = Path(__file__).with_suffix(".c"), Path(folder, "call_from_c")
    subprocess.run(["cc", source, "-I", folder, library, f"-Wl,-rpath,{folder}", "-o", program], check=True)
    arguments = b"".join(array.tobytes() for array in model.arguments)
    from_c = subprocess.run([program], input=arguments, stdout=subprocess.PIPE, check=True).stdout
    print(f"{library.name} has {library.stat().st_size:,} bytes")

from_python = tw.compile(model.module, libraries="none")(*model.arguments)
assert from_c == from_python.tobytes()
print(f"C and Python give the same {from_python.size:,} logits, bit for bit")
