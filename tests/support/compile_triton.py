"""Compiles the kernels ahead of time, which needs no GPU, and prints as JSON what it finds.

python compile_triton.py divisions    the kinds of float division, for each GPU
python compile_triton.py fp8          the instructions of the FP8 kernels on an H100
"""

import json
import re
import sys
from collections import Counter

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from weightpress.kernels.gpu import TritonBackend, decode_constants, encode_constants, programs
from weightpress.kernels.numbers import E2M1, E4M3, E5M2, INT4, INT8

TARGETS = [GPUTarget("cuda", sm, 32) for sm in (75, 86, 89, 90, 120)]
TARGETS.append(GPUTarget("hip", "gfx1100", 32))
TO_FP8 = programs.encode, {"values": "*i16", "out": "*u8"}, encode_constants(E4M3, "byte")
FROM_FP8 = programs.decode_elements, {"codes": "*u8", "out": "*i16"}, decode_constants(E4M3)
VARIANTS = [
    TO_FP8,
    (
        programs.encode,
        {"values": "*fp16", "out": "*u8"},
        encode_constants(E5M2, "byte") | {"RUN": 0},
    ),
    (
        programs.encode,
        {"values": "*fp32", "out": "*u8"},
        encode_constants(E2M1, "high_first") | {"RUN_IS_BLOCK": True},
    ),
    (programs.encode, {"values": "*fp32", "out": "*u8"}, encode_constants(INT4, "low_first")),
    (programs.encode_levels, {"values": "*fp32", "out": "*u8"}, {"GROUP": 16}),
    (programs.search, {"values": "*i16", "out": "*u8"}, encode_constants(E2M1, "byte")),
    (
        programs.search,
        {"values": "*fp32", "out": "*u8", "lookup": "*i16"},
        encode_constants(INT4, "byte"),
    ),
    (programs.rotate, {"values": "*i16", "out": "*fp32"}, {"PASSES": 4}),
    FROM_FP8,
    (programs.decode_elements, {"codes": "*u8", "out": "*fp32"}, decode_constants(INT8)),
    (programs.decode, {"codes": "*u8", "out": "*fp16"}, {"PER_BYTE": 2, "RUN": 1}),
]
TYPES = dict.fromkeys(["grid", "sums", "table", "row_scales", "lookup"], "*fp32") | {"count": "i64"}
TYPES |= {"picks": "*u8", "levels": "*i16", "candidates": "*u8"}
DEFAULTS = {"RUN": 16, "RUN_IS_BLOCK": False, "TRIES": 9, "GROUP": 16}
TILINGS = {"search": TritonBackend.searching, "rotate": TritonBackend.rotating}


def assembly(target, program, pointers, constants):
    """Compile as a launch on a real layer does, and return the assembly."""
    tiling = TILINGS.get(program.__name__, TritonBackend.coding)
    constants = DEFAULTS | constants | {"TILE": tiling.tile}
    constants = {k: v for k, v in constants.items() if k in program.arg_names}
    types = TYPES | pointers | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "i32") for name in program.arg_names}
    is_coding = "RUN" in constants
    # A launch tells the compiler which arguments are multiples of 16.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(program.arg_names)
        if signature[name].startswith("*") or (is_coding and name == "count")
    }
    source = ASTSource(program, signature, constants, aligned)
    compiled = triton.compile(source, target, tiling.options)
    assert compiled.asm["cubin" if target.backend == "cuda" else "hsaco"]
    return compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"]


def divisions():
    found = {}
    for target in TARGETS:
        kinds = set()
        for variant in VARIANTS:
            text = assembly(target, *variant)
            if variant[0] is not programs.search:  # It only compares errors.
                kinds |= set(re.findall(r"\bdiv\.[a-z.]*f32|v_div_fixup_f32", text))
        found[target.arch] = sorted(kinds)
    return found


def fp8():
    """Count the PTX instructions of each kind per value. The kernels have no loops."""
    found, per_thread = {}, TritonBackend.coding.tile // (32 * TritonBackend.coding.warps)
    for program, pointers, constants in (TO_FP8, FROM_FP8):
        for scales, run in (("per tensor", 0), ("per block", 16)):
            text = assembly(GPUTarget("cuda", 90, 32), program, pointers, constants | {"RUN": run})
            names = re.findall(r"^\s+(?:@!?%p\d+\s+)?([a-z][\w.:]*)\s.*;", text, re.MULTILINE)
            counts = {"all": len(names)} | Counter(names)
            found[f"{program.__name__} {scales}"] = {k: n / per_thread for k, n in counts.items()}
    return found


print(json.dumps({"divisions": divisions, "fp8": fp8}[sys.argv[1]]()))
