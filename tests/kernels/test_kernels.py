import numpy as np
import pytest
import torch

from weightpress.kernels import choose_backend
from weightpress.kernels.backend import Scales
from weightpress.kernels.numbers import BF16, E2M1, E4M3, E5M2, byte_table, grid_shape, widen

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From Triton's interpreter.

FP8 = {"e4m3": (E4M3, torch.float8_e4m3fn), "e5m2": (E5M2, torch.float8_e5m2)}
DTYPES = {"bf16": BF16, "fp16": np.float16, "fp32": np.float32}
BLOCKS = [(130, 1100), (1, 1100), (128, 128), (1, 16), (1, 32), (3, 7)]


def one_scale(shape, value=1.0):
    return Scales(np.full((1, 1), value, np.float32), shape)


def stored_as(values, dtype):
    if dtype == "bf16":
        return torch.from_numpy(values).bfloat16().view(torch.int16).numpy().view(BF16)
    return values.astype(DTYPES[dtype])


def sample(dtype, shape=(130, 1100)):
    random = np.random.default_rng(0)
    values = random.standard_normal(shape) * 10.0 ** random.uniform(-5, 1, shape)
    values[0, :40], values[1, 0] = 0, -0.0
    return stored_as(values.astype(np.float32), dtype)


def nearest_codes(values, levels):
    """By search, in float64: the nearest level, and of two the one with the even code."""
    gaps = np.abs(np.minimum(np.abs(values), levels[-1])[:, None] - levels)
    odd = np.arange(len(levels)) % 2
    return np.where(gaps == gaps.min(1, keepdims=True), odd, 2).argmin(1)


@pytest.fixture(scope="module")
def reference():
    from weightpress.kernels.reference import TorchBackend

    return TorchBackend("cpu")


@pytest.mark.parametrize("kind", FP8)
def test_code_values_are_torchs(kind):
    element, dtype = FP8[kind]
    theirs = torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()
    np.testing.assert_array_equal(element.values, np.where(np.isinf(theirs), np.nan, theirs))


@pytest.mark.parametrize("source", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", FP8)
def test_every_16_bit_value_gets_the_nearest_fp8_code(backend, source, kind):
    element, dtype = FP8[kind]
    values = np.arange(65536, dtype=np.uint16).view(DTYPES[source]).reshape(64, 1024)
    codes = np.empty(values.shape, np.uint8)
    loss = backend.encode(values, one_scale(values.shape), element, "byte", codes)
    levels = torch.arange(128, dtype=torch.uint8).view(dtype).double().numpy()
    exact = widen(values).ravel().astype(np.float64)
    expected = nearest_codes(exact, levels[np.isfinite(levels)]) | np.signbit(exact) << 7
    numbers = ~np.isnan(exact)
    np.testing.assert_array_equal(codes.ravel()[numbers], expected[numbers])
    assert not loss.finite  # How the pipeline learns of the NaNs.


@pytest.mark.parametrize(
    ("packing", "expected"), [("high_first", "02 24 46 67 8f"), ("low_first", "20 42 64 76 f8")]
)
def test_fp4_ties_saturation_and_order(backend, packing, expected):
    values = np.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100, -0.1, -6]], np.float32)
    codes = np.empty((1, 5), np.uint8)
    backend.encode(values, one_scale(values.shape), E2M1, packing, codes)
    assert codes.tobytes() == bytes.fromhex(expected)
    back = np.empty_like(values)
    backend.decode(codes, one_scale(values.shape, 2), byte_table(E2M1.values, packing), back)
    assert back.tolist() == [[0, 2, 2, 4, 4, 8, 8, 12, 0, -12]]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_block_amax(backend, block):
    values = sample("bf16")
    magnitudes = np.abs(widen(values))
    by_rows = np.maximum.reduceat(magnitudes, range(0, 130, block[0]), 0)
    expected = np.maximum.reduceat(by_rows, range(0, 1100, block[1]), 1)
    np.testing.assert_array_equal(backend.block_amax(values, block), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_block_amax_shows_nan_and_infinity(backend, dtype):
    values = stored_as(np.array([[1, np.nan, 2], [1, -np.inf, 2]], np.float32), dtype)
    np.testing.assert_array_equal(backend.block_amax(values, (1, 3)), [[np.nan], [np.inf]])


@pytest.mark.parametrize(
    ("dtype", "element", "packing", "block"),
    [
        ("bf16", E4M3, "byte", (130, 1100)),
        ("fp16", E5M2, "byte", (1, 1100)),
        ("fp32", E4M3, "byte", (128, 128)),
        ("bf16", E2M1, "high_first", (1, 16)),
        ("fp16", E2M1, "low_first", (1, 32)),
        ("fp32", E4M3, "byte", (3, 7)),
    ],
)
def test_backends_give_the_references_bytes(
    fast_backend, reference, dtype, element, packing, block
):
    values = sample(dtype)
    scales = Scales(reference.block_amax(values, block) / np.float32(element.largest), block)
    table = byte_table(element.values, packing)
    results = []
    for each in (fast_backend, reference):
        codes, back = np.empty((130, 1100 // table.shape[1]), np.uint8), np.empty_like(values)
        loss = each.encode(values, scales, element, packing, codes)
        rounding = each.decode(codes, scales, table, back)
        results.append((codes.tobytes(), back.tobytes(), loss.relative, rounding.relative))
    assert results[0][:2] == results[1][:2]
    assert results[0][2:] == pytest.approx(results[1][2:], rel=1e-3)
    exact = widen(values).astype(np.float64)
    measured = np.linalg.norm(widen(back) - exact) / np.linalg.norm(exact)
    assert results[0][2] == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("scale", [0.0123456, 1.1754944e-38, 3e-42, 7e33])
def test_division_is_exact_at_any_scale(fast_backend, reference, scale):
    """Quotients that lie within a few float32 steps of a tie show an approximate division."""
    levels = E4M3.values[:127].astype(np.float64)
    ties = ((levels[1:] + levels[:-1]) / 2 * float(np.float32(scale))).astype(np.float32)
    values = np.maximum(ties.view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None], 0)
    values, scales = values.view(np.float32), one_scale(values.shape, scale)
    codes = np.empty(values.shape, np.uint8)
    fast_backend.encode(values, scales, E4M3, "byte", codes)
    quotients = (values / np.float32(scale)).ravel().astype(np.float64)
    np.testing.assert_array_equal(codes.ravel(), nearest_codes(quotients, levels))
    back = np.empty_like(values)
    fast_backend.decode(codes, scales, byte_table(E4M3.values), back)
    np.testing.assert_array_equal(back, E4M3.values[codes] * np.float32(scale))


@pytest.mark.parametrize("target", DTYPES)
@pytest.mark.parametrize("source", DTYPES)
def test_cast_rounds_as_torch_does(backend, source, target):
    bits = np.arange(65536, dtype=np.uint32)
    if source == "fp32":  # Ties of both 16-bit types, and their neighbours.
        low = np.array([0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
        values = (bits << 16 | low[:, None]).view(np.float32)
    else:
        values = bits.astype(np.uint16).view(DTYPES[source])[None]
    out = np.empty(values.shape, DTYPES[target])
    backend.cast(values, out)
    np.testing.assert_array_equal(widen(out), widen(stored_as(widen(values), target)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_decoding_a_nan_code_shows_in_the_loss(backend, dtype):
    out = np.empty((1, 2), DTYPES[dtype])
    codes = np.array([[0x38, 0x7F]], np.uint8)
    assert not backend.decode(codes, one_scale((1, 2)), byte_table(E4M3.values), out).finite
    np.testing.assert_array_equal(widen(out), [[1, np.nan]])


def test_grid_counts_ragged_blocks():
    assert grid_shape((129, 256), (128, 128)) == (2, 2)


def test_auto_takes_triton_on_a_gpu_and_numba_elsewhere():
    assert choose_backend("auto", searching=True)[0].name == (
        "triton" if torch.cuda.is_available() else "numba"
    )
