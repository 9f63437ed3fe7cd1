"""macOS."""

import ctypes

from thunkwright.systems.base import System

_APPLES_NAMES = {"aarch64": "arm64", "x86_64": "x86_64"}


class MacOS(System):
    clock, coarse_clock = 8, 9  # CLOCK_UPTIME_RAW, and its approximation
    private_anonymous_map = 0x1002
    online_cores_setting = 58
    once_signature = 0x30B1BCBA
    context_stack_words = 1, 2
    arm_feature_settings = {
        "neon": "hw.optional.neon",
        "crc": "hw.optional.armv8_crc32",
        "lse": "hw.optional.arm.FEAT_LSE",
        "fullfp16": "hw.optional.arm.FEAT_FP16",
        "rdm": "hw.optional.arm.FEAT_RDM",
        "rcpc": "hw.optional.arm.FEAT_LRCPC",
        "sve": "hw.optional.arm.FEAT_SVE",  # no Mac has it, and a named processor must not bring it
        "dotprod": "hw.optional.arm.FEAT_DotProd",
        "i8mm": "hw.optional.arm.FEAT_I8MM",
        "bf16": "hw.optional.arm.FEAT_BF16",
    }
    library_suffix = ".dylib"

    def triple(self, architecture: str) -> str:
        return f"{_APPLES_NAMES[architecture]}-apple-macosx12.0.0"  # the first to have the settings above

    def library_file(self, name: str, version: int | None = None) -> str:
        return f"lib{name}.dylib" if version is None else f"lib{name}.{version}.dylib"

    def c_compiler(self, architecture: str, is_cross: bool) -> list[str]:
        return ["cc", "-arch", _APPLES_NAMES[architecture]]

    def link_flags(self, file_name: str) -> list[str]:
        return ["-dynamiclib", "-install_name", f"@rpath/{file_name}"]

    def private_cache_bytes(self) -> int | None:
        """The fast cores of Apple's own processors share their second level, a few to each."""
        return _setting("hw.perflevel0.l2cachesize") // (_setting("hw.perflevel0.cpusperl2") or 1) or None

    def arm_features(self) -> frozenset[str]:
        return frozenset(name for name, setting in self.arm_feature_settings.items() if _setting(setting))


def _setting(name: str) -> int:
    """An integer of the kernel's, or zero if it has none of that name."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
