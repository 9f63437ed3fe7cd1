"""Follows one page of the manual in the current folder: `python follow.py PAGE.md`.

Its `python` blocks share one namespace, and each `sh` block is a script that stops at the first failure. A block of
any language whose first line is a comment that holds only a file's name is saved under that name.
"""

import linecache
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

INSTALLS = r"^(pip|uv|apt|apt-get|make|git clone) "  # every target of make sets up .venv
NEEDS_HARDWARE = r"# needs (a GPU|GPUs|several machines)"  # which leaves out a command, or a whole Python block
MEASURES = r"^python (-m benchmarks|benchmarks/|scripts/measure_)"  # these need a quiet machine, and only get --help
FAILS = r"# fails"  # on a command that has to

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"(?:#|//) ([\w-]+\.\w+)\n")


def blocks(page):
    """The language, the first line's number and the text of each."""
    text = page.read_text(encoding="utf-8")
    for found in _BLOCK.finditer(text):
        yield found[2], text.count("\n", 0, found.start(3)) + 1, textwrap.dedent(found[3])


def script(block):
    lines = []
    for line in block.replace("\\\n", " ").splitlines():
        if re.search(INSTALLS, line) or re.search(NEEDS_HARDWARE, line):
            continue
        if re.search(MEASURES, line):
            line = re.split(" [#>|]", line)[0] + " --help"
        lines.append(f"if {line}\nthen false; fi" if re.search(FAILS, line) else line)
    return "\n".join(lines)


def follow(page):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[0], sys.argv[1:] = "", []
    linecache.cache[str(page)] = 0, None, page.read_text(encoding="utf-8").splitlines(True), str(page)
    for language, line, block in blocks(page):
        print(f"{page.name}:{line}", file=sys.stderr, flush=True)
        if named := _FILE_NAME.match(block):
            Path(named[1]).write_text(block, encoding="utf-8")
        elif language == "sh":
            subprocess.run(["bash", "-euxo", "pipefail", "-c", script(block)], check=True)
        elif language == "python" and not re.search(NEEDS_HARDWARE, block):
            exec(compile("\n" * (line - 1) + block, page, "exec"), vars(main))


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
