"""Python imports this as it starts, and so does every process that it starts."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

import stand_ins  # noqa: E402

stand_ins.install()
