"""Python imports this as it starts, and so does every process that it starts."""

import os
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

try:
    import stand_ins

    stand_ins.install()
except Exception:  # Python would go on, and load any real library that is installed
    traceback.print_exc()
    os._exit(1)
