"""The time and memory that asking the host takes in a running ComfyUI server. Linux only.

    COMFYUI_ROOT=... python benchmarks/host_check.py

It plans each model for NVFP4 with the Inspect node. The files are sparse, and hold no weights.
"""

from __future__ import annotations

import json
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from comfy_server import conversion, serve
from headers import headers, write_header

MODELS = ["MiniMax H3", "Flux.2 dev", "Qwen3-VL 32B H3", "LTX-2 AV", "all-in-one Flux+T5+clip"]
MODELS += ["Cascade C"]


def megabytes(pid: int, key: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{key}:\s*(\d+)", status)[0]) / 1000


def main() -> None:
    print("| model | GB | seconds | added peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, serve("COMFYUI_ROOT", Path(folder)) as server:
        for name in MODELS:
            path = write_header(server.models / f"{name}.safetensors", headers()[name])
            step = "WeightpressQuantize", {"format": "nvfp4", "effort": "auto"}
            nodes = conversion(path.name, step)
            nodes["save"] = "WeightpressInspect", {"checkpoint": ["step0", 0]}
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # This resets the peak.
            before, started = megabytes(server.pid, "VmRSS"), time.perf_counter()
            report = json.loads(server.run(**nodes)["save"]["weightpress"][0])
            seconds, added = time.perf_counter() - started, megabytes(server.pid, "VmHWM") - before
            assert report["loader"]["checked_by"] == "host"
            print(f"| {name} | {path.stat().st_size / 1e9:.0f} | {seconds:.1f} | {added:.0f} |")


if __name__ == "__main__":
    main()
