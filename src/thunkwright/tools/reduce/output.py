"""The files that hold the best case so far."""

from pathlib import Path

from thunkwright.errors import Error
from thunkwright.support.files import replacing_together
from thunkwright.tools import values
from thunkwright.tools.reduce.case import Case

_MARK = "// Reduced by thunkwright."


class Output:
    """It only ever replaces what an earlier reduction wrote."""

    def __init__(self, path: Path) -> None:
        if not path.name or path.suffix == ".npz":
            raise Error(f"{path} is no name for the reduced module", cause="file", remedy="call it NAME.hlo")
        self._module, self._arguments = path, path.with_suffix(".npz")
        is_ours = path.is_file() and path.read_bytes().startswith(_MARK.encode())
        for each in self._module, self._arguments:
            if each.exists() and not is_ours:
                problem = f"{each} is not from an earlier reduction, and would be overwritten"
                raise Error(problem, cause="file", remedy="move it, or choose another name")

    def __str__(self) -> str:
        return f"{self._module} and {self._arguments}"

    def write(self, case: Case, notes: str) -> None:
        lines = [*notes.splitlines(), *[f"donate={','.join(map(str, case.donate))}"] * bool(case.donate)]
        with replacing_together([str(self._arguments), str(self._module)]) as (arguments, module):
            module.write("".join([f"{_MARK}\n", *(f"// {line}\n" for line in lines), case.text]).encode())
            values.save(arguments, values.flatten(tuple(case.arguments)))
