"""Writing BF16 files with Flux's shapes and random weights, and calibrations for them."""

from __future__ import annotations

import json
import math
import os
import sys
from pathlib import Path

import numpy as np

WIDTH = 3072
HESSIAN_SIDE = 64
"""The block size and the rank that the default memory of a calibration gives Flux."""
OUTER = {
    "img_in": (WIDTH, 64),
    "txt_in": (WIDTH, 4096),
    "time_in.in_layer": (WIDTH, 256),
    "time_in.out_layer": (WIDTH, WIDTH),
    "vector_in.in_layer": (WIDTH, 768),
    "final_layer.linear": (64, WIDTH),
}
_DOUBLE = {
    "mod.lin": (6, 1),
    "attn.qkv": (3, 1),
    "attn.proj": (1, 1),
    "mlp.0": (4, 1),
    "mlp.2": (1, 4),
}
_SINGLE = {"linear1": (7, 1), "linear2": (1, 5), "modulation.lin": (3, 1)}


def flux_shapes(size: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of Flux.1's layers, adding layers until they take ``size`` bytes.

    The layers have their real widths, and there are two single blocks for each double block.
    """
    linears = dict(OUTER)
    block = 0
    while True:
        layers = {
            f"single_blocks.{2 * block + n}.{k}": s for n in (0, 1) for k, s in _SINGLE.items()
        }
        for side in ("img", "txt"):
            layers |= {f"double_blocks.{block}.{side}_{k}": s for k, s in _DOUBLE.items()}
        for name, (rows, columns) in layers.items():
            linears[name] = rows * WIDTH, columns * WIDTH
            if 2 * sum(map(math.prod, linears.values())) >= size:
                return {
                    f"{layer}.{kind}": shape[:sides]
                    for layer, shape in linears.items()
                    for kind, sides in (("weight", 2), ("bias", 1))
                }
        block += 1


def write_model(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        size = 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    noise = random.standard_normal(1 << 21, np.float32) * np.float32(0.02)
    pool = (noise.view(np.uint32) >> 16).astype(np.uint16).data.cast("B")
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        remaining = end
        while remaining:
            start = 2 * int(random.integers(1 << 20))
            remaining -= file.write(pool[start : start + remaining])
            if sys.platform == "linux" and random.integers(32) == 0:  # Keep the cache small.
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_calibration(model: Path, path: Path) -> None:
    """Write random statistics for each layer of ``model``, of the size that Flux's have."""
    import weightpress as wp
    from weightpress.core.calibration import migration, statistics
    from weightpress.core.weights.workers import Pool, Worker

    random, worker, layers = np.random.default_rng(0), Worker(Pool("numba")), {}
    for name, weight in wp.load(model).plan().weights.items():
        if len(weight.shape) != 2:
            continue
        width = weight.shape[1]
        sizes = np.exp(random.standard_normal((width, 1), np.float32) / 2)
        inputs = sizes * random.standard_normal((width, 2 * HESSIAN_SIDE), np.float32)
        runs = inputs.reshape(-1, HESSIAN_SIDE, 2 * HESSIAN_SIDE)
        blocks = runs @ runs.transpose(0, 2, 1) / (2 * HESSIAN_SIDE)
        factor = sizes * random.standard_normal((width, HESSIAN_SIDE), np.float32) / 8
        hessian = statistics.as_tensor(blocks), statistics.as_tensor(factor)
        damping, rows = migration.migrated(*hessian, 20_000, damping=None, rows=None)
        recorded = statistics.InputStatistics(*hessian, 20_000, damping, rows)
        first_row = statistics.as_tensor(weight.float32(range(1), worker)[0, :64])
        layers[name.removesuffix(".weight")] = statistics.LayerStatistics(
            weight.shape, 10.0, 0.1, recorded, first_row, None
        )
    statistics.Calibration(layers, runs=8).save(path)
