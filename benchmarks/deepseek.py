"""Time ``dequantize`` and ``inspect`` on a DeepSeek-style FP8 folder, and a plain BF16 copy.

python benchmarks/deepseek.py --size 4
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from speed import PEERS, WEIGHTPRESS, interleave, prepare_model, show
from timing import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=float, default=4, help="of the FP8 folder, in GB")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model, fp8, output = (Path(name) / part for part in ("bf16.safetensors", "fp8", "out"))
        prepare_model(model, 2 * options.size)
        flags = ["--convention", "deepseek", "--shard-size", "1GB", "-o", fp8]
        measure([*WEIGHTPRESS, "quantize", model, *flags])
        cases = {
            "copy": ([*PEERS, "copy", model, output], model),
            "dequantize": ([*WEIGHTPRESS, "dequantize", fp8, "-o", output], fp8),
            "inspect": ([*WEIGHTPRESS, "inspect", fp8], fp8),
        }
        show(interleave(cases, output, options.repeat), model.stat().st_size)


if __name__ == "__main__":
    main()
