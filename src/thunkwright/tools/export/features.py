"""Native code that asks the processor whether it has every instruction that a target's code may hold."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import PRED, S64, U32
from thunkwright.runtime.core import system
from thunkwright.target import Target

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000000
# By CPUID's leaf, subleaf and register: the bit of each feature that LLVM may use for our code.
_CPUID_BITS = {
    (1, 0, _ECX): {
        "sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "movbe": 22,
        "popcnt": 23, "avx": 28, "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "adx": 19, "avx512ifma": 21, "avx512cd": 28,
        "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, _ECX): {
        "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "vpclmulqdq": 10, "avx512vnni": 11, "avx512bitalg": 12,
        "avx512vpopcntdq": 14,
    },
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "avx10.1": 19, "egpr": 21},
    (0x24, 0, _EBX): {"avx10.2": 1},  # the version number, of which 1 is the only one below 2
    (_EXTENDED + 1, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}  # fmt: skip
_HAS_XGETBV = 1 << 27
_XCR0_BITS = {"avx": 0x6, "avx512f": 0xE0, "egpr": 1 << 19}  # the registers that the system has to save
_IMPLIED = {  # by LLVM's name for the processor, beyond the features that its `Target` lists
    "x86-64-v2": {"cx16", "sahf"},
    "x86-64-v3": {"cx16", "sahf", "movbe"},
    "x86-64-v4": {"cx16", "sahf", "movbe"},
}
# The attributes of a function that every processor of the architecture can run.
BASELINE = {
    "x86_64": '"target-cpu"="x86-64" "target-features"="+sse2"',
    "aarch64": '"target-cpu"="generic" "target-features"="+neon"',
}


def is_supported(fn: Function) -> Value:
    target: Target = fn.target
    if target.architecture == "aarch64":
        return system.has_arm_features(fn, target.features)
    needed, supported = target.features | _IMPLIED.get(target.cpu, set()), fn.variable(fn.constant(PRED, True))

    def mask(bits: dict[str, int]) -> int:
        return sum(1 << bit for feature, bit in bits.items() if feature in needed)

    def require(word: Value, bits: int) -> None:
        supported.set(supported.get() & (word & bits).eq(bits))

    for (leaf, subleaf, register), bits in _CPUID_BITS.items():
        if mask(bits):
            supported.set(supported.get() & (_cpuid(fn, leaf & _EXTENDED, 0, _EAX) >= leaf))
            require(_cpuid(fn, leaf, subleaf, register), mask(bits))
    if saved := sum(state for feature, state in _XCR0_BITS.items() if feature in needed):
        require(_cpuid(fn, 1, 0, _ECX), _HAS_XGETBV)
        with fn.when(supported.get()):
            require(fn.effect(U32, 1, 'call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)').to(S64), saved)
    return supported.get()


def _cpuid(fn: Function, leaf: int, subleaf: int, register: int) -> Value:
    registers, four = fn.fresh(), "{i32, i32, i32, i32}"
    constraints = "={ax},={bx},={cx},={dx},{ax},{cx}"
    fn.line(f'%{registers} = call {four} asm sideeffect "cpuid", "{constraints}"(i32 {leaf}, i32 {subleaf})')
    return fn.effect(U32, 1, f"extractvalue {four} %{registers}, {register}").to(S64)
