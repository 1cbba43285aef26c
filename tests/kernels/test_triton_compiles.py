import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def compiled(what):
    pytest.importorskip("triton", reason="Triton is not installed")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).parents[1] / "support" / "compile_triton.py"
    output = subprocess.check_output([sys.executable, script, what], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def test_kernels_compile_for_every_gpu_with_ieee_division():
    nvidia = {sm: ["div.rn.f32"] for sm in ("75", "86", "89", "90", "120")}
    assert compiled("divisions") == nvidia | {"gfx1100": ["v_div_fixup_f32"]}


def test_fp8_kernels_move_whole_vectors_and_look_nothing_up_for_each_value():
    for kernel, per_value in compiled("fp8").items():
        vectors = per_value["ld.global.v4.b32"] + per_value["st.global.v4.b32"]
        assert 16 * vectors == 3, kernel  # These are the bytes of one BF16 value and its code.
        loads = sum(n for name, n in per_value.items() if name.startswith("ld.global"))
        divisions = sum(
            count for name, count in per_value.items() if name[:5] in ("div.s", "div.u")
        )
        assert loads < 0.5 and divisions < 0.5, kernel
