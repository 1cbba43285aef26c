"""Compiles every kernel for each GPU ahead of time. Prints the division that it finds in each."""

import json
import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from weightpress.kernels.gpu import OPTIONS, TILE, encode_constants, programs
from weightpress.kernels.numbers import E2M1, E4M3, E5M2, INT4

TARGETS = [GPUTarget("cuda", sm, 32) for sm in (75, 86, 89, 90, 120)]
TARGETS.append(GPUTarget("hip", "gfx1100", 32))
VARIANTS = [
    (programs.encode, {"values": "*i16", "out": "*u8"}, encode_constants(E4M3, "byte")),
    (
        programs.encode,
        {"values": "*fp16", "out": "*u8"},
        encode_constants(E5M2, "byte") | {"RUN": 0},
    ),
    (
        programs.encode,
        {"values": "*fp32", "out": "*u8"},
        encode_constants(E2M1, "high_first") | {"RUN": 16},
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
    (programs.decode, {"codes": "*u8", "out": "*i16"}, {"PER_BYTE": 1}),
    (programs.decode, {"codes": "*u8", "out": "*fp16"}, {"PER_BYTE": 2}),
]
TYPES = dict.fromkeys(["grid", "sums", "table", "row_scales", "lookup"], "*fp32") | {"count": "i64"}
TYPES |= {"picks": "*u8", "levels": "*i16", "candidates": "*u8"}

found = {}
for target in TARGETS:
    divisions = set()
    for program, pointers, constants in VARIANTS:
        constants = {"TILE": TILE, "RUN": -1, "TRIES": 9, "GROUP": 16} | constants
        constants = {name: value for name, value in constants.items() if name in program.arg_names}
        types = TYPES | pointers | dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, "i32") for name in program.arg_names}
        compiled = triton.compile(ASTSource(program, signature, constants), target, OPTIONS)
        assert compiled.asm["cubin" if target.backend == "cuda" else "hsaco"]
        text = compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"]
        if program is not programs.search:  # It only compares errors.
            divisions |= set(re.findall(r"\bdiv\.[a-z.]*f32|v_div_fixup_f32", text))
    found[target.arch] = sorted(divisions)
print(json.dumps(found))
