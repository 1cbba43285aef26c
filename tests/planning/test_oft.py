"""The cost of merging an OFT."""

import numpy as np
import torch
from helpers import converted, noise, relative_error, write

import weightpress as wp


def test_each_block_is_solved_once(tmp_path, small_chunks, monkeypatch):
    weight, blocks = noise(256, 256).float(), noise(2, 128, 128, seed=1).float()
    model = write(tmp_path / "m.safetensors", {"blocks.0.fc.weight": weight})
    lora = write(tmp_path / "l.safetensors", {"lora_unet_blocks_0_fc.oft_blocks": blocks})
    solved, solve = [], np.linalg.solve
    monkeypatch.setattr(np.linalg, "solve", lambda a, b: solved.append(len(a)) or solve(a, b))
    result = converted(wp.apply_lora(wp.load(model), lora))["blocks.0.fc.weight"]
    assert sum(solved) == 2
    skew, identity = blocks - blocks.mT, torch.eye(128)
    rotations = (identity + skew) @ (identity - skew).inverse()
    assert relative_error(result, torch.block_diag(*rotations.mT) @ weight) < 1e-5
