"""When the GPU is taken, and what happens when it is full."""

import itertools

import numpy as np
import pytest
import torch
from helpers import noise, write

import weightpress as wp
from weightpress import kernels
from weightpress.kernels.backend import Scales
from weightpress.kernels.cpu import NumbaBackend
from weightpress.kernels.numbers import BF16, E4M3, E5M2, INT8, byte_table, grid_shape, widen
from weightpress.kernels.reference import TorchBackend


@pytest.fixture
def small_gpu(monkeypatch):
    """Stands in for a GPU whose memory runs out at the call that its ``room`` numbers."""

    class SmallGpu(NumbaBackend):
        name, device, room, calls = "triton", "cuda:0", 10**9, itertools.count()
        fused = None

        def block_amax(self, values, block):
            if next(self.calls) >= self.room:
                raise MemoryError
            return super().block_amax(values, block)

        def is_full(self, error):
            return isinstance(error, MemoryError)

    monkeypatch.setitem(kernels.BACKENDS, "triton", SmallGpu)
    monkeypatch.setattr(kernels, "gpu_is_started", lambda: True)
    monkeypatch.setattr(kernels, "find_spec", lambda name: True)
    return SmallGpu


def test_auto_takes_the_gpu_only_to_search(model, small_gpu):
    def backend(*format, **options):
        return wp.save(wp.quantize(wp.load(model), *format, **options), overwrite=True).backend

    assert backend("nvfp4") == "triton on cuda:0"
    assert backend("fp8") == backend("nvfp4", effort="fast") == "numba"


@pytest.mark.parametrize("room", [0, 5, 17])
def test_a_full_gpu_hands_over_to_the_cpu(model, small_gpu, small_chunks, room, tmp_path):
    plan, small_gpu.room = wp.quantize(wp.load(model), "nvfp4"), room
    report, exact = wp.save(plan), wp.save(plan, tmp_path / "b.safetensors", backend="numba")
    assert "memory was full" in str(report) and report.error == pytest.approx(exact.error)
    assert report.output.read_bytes() == exact.output.read_bytes()
    with pytest.raises(wp.WeightpressError, match="GPU's memory is full"):
        wp.save(plan, backend="triton", overwrite=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_real_gpu_stays_within_its_bound_and_may_be_full(tmp_path):
    source = write(tmp_path / "m.safetensors", {"blocks.0.a.weight": noise(8192, 8192)})
    plan = wp.quantize(wp.load(source), "w4a8")
    torch.cuda.reset_peak_memory_stats()
    assert wp.save(plan).backend.startswith("triton")
    assert torch.cuda.max_memory_allocated() < kernels.GPU_BYTES
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(30e6 / torch.cuda.mem_get_info()[1])
    try:
        assert "memory was full" in str(wp.save(plan, overwrite=True))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_every_backend_passes_the_gpus_rehearsal(fast_backend):
    pytest.importorskip("triton", reason="Triton is not installed")
    from weightpress.kernels.gpu import _rehearsal

    expected = _rehearsal(NumbaBackend())
    assert _rehearsal(fast_backend) == expected and len(set(expected[:64])) > 1


@pytest.mark.filterwarnings("ignore:invalid value")  # The interpreter multiplies NaNs in numpy.
@pytest.mark.parametrize("block", [(37, 272), (1, 272), (8, 128), (5, 7)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("element", [E4M3, E5M2, INT8])
def test_every_code_is_computed_as_the_table_has_it(fast_backend, element, dtype, block):
    codes = np.resize(np.arange(256, dtype=np.uint8), (37, 272))
    grid = np.random.default_rng(0).random(grid_shape(codes.shape, block), np.float32)
    ours, expected = np.empty((2, *codes.shape), dtype)
    scales = Scales(grid, block)
    loss = fast_backend.decode_elements(codes, scales, element, ours)
    TorchBackend("cpu").decode(codes, scales, byte_table(element.values), expected)
    is_nan = np.isnan(widen(expected))
    np.testing.assert_array_equal(np.isnan(widen(ours)), is_nan)
    assert ours[~is_nan].tobytes() == expected[~is_nan].tobytes()
    assert loss.finite == (not is_nan.any())
