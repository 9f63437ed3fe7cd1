"""Looking inside a run: the profiler, and the thunk passes that check, sum and save buffers."""

from typing import Any

# Options for a compile that only serves as a reference, whatever THUNKWRIGHT_OPTIONS says.
NO_DEBUGGING: dict[str, Any] = dict.fromkeys(("check_nan", "check_inf"), "off")
NO_DEBUGGING |= dict.fromkeys(("checksums_to", "save_buffers_to", "profile_to"), "")
