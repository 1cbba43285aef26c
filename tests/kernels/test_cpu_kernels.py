"""What only the CPU's kernels can get wrong: ragged ends, processors, and the cache."""

import operator
import os
import subprocess
import sys

import numpy as np
import pytest

from weightpress.core.formats.w4a8 import CODEBOOK, _table
from weightpress.kernels.backend import Candidates, GptqStep, Levels, Neighbours, Scales
from weightpress.kernels.cpu import NumbaBackend
from weightpress.kernels.cpu.dsl.jit import kernel
from weightpress.kernels.groups import CodeRange
from weightpress.kernels.numbers import E2M1, E4M3, E5M2, INT4, INT8, byte_table
from weightpress.kernels.reference import TorchBackend

OURS, REFERENCE = NumbaBackend(), TorchBackend("cpu")
TABLE = _table(CODEBOOK.tobytes())
FENCE = 64


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def fenced(array):
    """A copy amid bytes that are NaN as floats, and a check that those are still there."""
    memory = np.full(array.nbytes + 2 * FENCE, 0xFF, np.uint8)
    inner = memory[FENCE:-FENCE].view(array.dtype).reshape(array.shape)
    inner[:] = array
    return inner, lambda: memory[:FENCE].min() == memory[-FENCE:].min() == 0xFF


def assert_same(operation, *arguments, out):
    target, intact = fenced(out)
    ours = getattr(OURS, operation)(fenced(arguments[0])[0], *arguments[1:], target)
    theirs = getattr(REFERENCE, operation)(*arguments, out)
    assert target.tobytes() == out.tobytes() and intact()
    assert (ours.error, ours.signal) == pytest.approx((theirs.error, theirs.signal), rel=1e-4)


@pytest.mark.parametrize("across", [6, 16, 100])
@pytest.mark.parametrize(("element", "packing"), [(E4M3, "byte"), (INT4, "low_first")])
def test_every_length_of_a_ragged_end(element, packing, across):
    table = byte_table(element.values + np.float32(0.3), packing)  # Padding would not decode to 0.
    per_byte, block = table.shape[1], (2, across)
    for width in range(per_byte, 50, per_byte):
        values, codes = noise(3, width), np.zeros((3, width // per_byte), np.uint8)
        peaks = REFERENCE.block_amax(values, block)
        np.testing.assert_array_equal(OURS.block_amax(fenced(values)[0], block), peaks)
        scales = Scales(fenced(peaks / np.float32(element.largest))[0], block)
        assert_same("encode", values, scales, element, packing, out=codes)
        assert_same("decode", codes, scales, table, out=np.zeros(values.shape, np.float16))
        assert_same("cast", values, out=np.zeros(values.shape, np.uint16))


@pytest.mark.parametrize("group", [4, 16, 64, 256, 1024, 4096])
def test_every_rotation(group):
    values = noise(3, 3 * group)
    expected = REFERENCE.rotate(values, group).numpy()
    assert OURS.rotate(fenced(values)[0], group).tobytes() == expected.tobytes()


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("dtype", ["f4", "f2", "u2"])
def test_the_amax_of_any_number_of_groups(group, dtype):
    for groups in (1, 5, 16, 35):
        values = np.empty((3, group * groups), dtype)
        REFERENCE.cast(noise(*values.shape), values)
        values.view(np.uint8)[-1, -values.itemsize :] = 0xFF  # This is a NaN in every dtype.
        expected = REFERENCE.block_amax(values, (1, group))
        np.testing.assert_array_equal(OURS.block_amax(fenced(values)[0], (1, group)), expected)


@pytest.mark.parametrize("element", [E4M3, E5M2, INT8])
def test_computed_values_are_those_of_the_table(element):
    codes, scales = np.arange(256, dtype="u1")[None], Scales(np.full((1, 1), 0.3, "f4"), (1, 256))
    out = np.empty(codes.shape, np.float32)
    OURS.decode_elements(codes, scales, element, out)
    np.testing.assert_array_equal(out[0], element.values * np.float32(0.3))


@pytest.mark.parametrize("width", [1, 16, 37])
def test_the_errors_of_several_scales(width):
    values, scales = noise(5, width), abs(noise(5, 3)) + np.float32(0.1)
    expected = REFERENCE.errors(values, scales, INT4)
    np.testing.assert_allclose(OURS.errors(fenced(values)[0], scales, INT4), expected, rtol=1e-3)


def neighbours_of(values, rows, table):
    top_level = 6 if table is None else 1
    amax = REFERENCE.block_amax(values, (1, 16))
    defaults = np.empty(amax.shape, np.uint8)
    REFERENCE.encode(amax, Scales(rows * top_level, (1, amax.shape[1])), E4M3, "byte", defaults)
    return Neighbours(defaults, top_level, (-2, -1, 1, 2, 3), E2M1, table)


def search_error(values, rows, tried, picks):
    out = np.empty(values.shape, np.uint8)
    if tried.table is not None:
        return REFERENCE.encode_levels(values, Levels(rows, picks, tried.table), out).relative
    scales = Scales(E4M3.values[picks] * rows, (1, 16))
    return REFERENCE.encode(values, scales, E2M1, "byte", out).relative


@pytest.mark.parametrize("table", [None, TABLE], ids=["scales", "levels"])
@pytest.mark.parametrize("kind", ["gaussian", "heavy tails", "uneven groups", "sparse"])
def test_the_search_is_within_a_thousandth_of_an_exact_one(table, kind):
    random = np.random.default_rng(0)
    values = (
        noise(64, 4096)
        * {
            "gaussian": 1,
            "heavy tails": np.exp(random.standard_normal((64, 4096), "f4")),
            "uneven groups": np.exp(2 * random.standard_normal((64, 256), "f4")).repeat(16, 1),
            "sparse": random.random((64, 4096)) < 0.1,
        }[kind]
    )
    rows = abs(values).max(1, keepdims=True) / np.float32(6 * 448 if table is None else 127)
    tried = neighbours_of(values, rows, table)
    picks = OURS.search(values, rows, tried), REFERENCE.search(values, rows, tried), tried.picks
    ours, exact, default = (search_error(values, rows, tried, one) for one in picks)
    assert ours < 1.001 * exact and ours < default


@pytest.mark.parametrize("groups", [1, 15, 16, 35])
@pytest.mark.parametrize("table", [None, TABLE], ids=["scales", "levels"])
def test_searches_with_ragged_ends(table, groups):
    values, rows = noise(groups, 16 * groups), np.full((groups, 1), 0.03, np.float32)
    tried = neighbours_of(values, rows, table)
    picks = OURS.search(fenced(values)[0], rows, tried)
    assert np.mean(picks == REFERENCE.search(values, rows, tried)) > 0.9
    levels = Levels(rows, picks, TABLE)
    assert_same("encode_levels", values, levels, out=np.zeros(values.shape, np.uint8))


def gptq_steps(width, block, rank=5):
    """Steps with random couplings. The last block runs first, and each one runs backwards."""
    steps = []
    for start in range(0, width, block):
        side = min(block, width - start)
        feed, order = np.tril(noise(side, side), -1) / 16, np.arange(side, dtype="i4")[::-1].copy()
        couplings = noise(side, rank) / 16, noise(rank, side) / 16
        steps.append(GptqStep(start, order, feed, 1 + abs(noise(side)), *couplings))
    return steps[::-1]


def gptq_candidates(kind, rows, width):
    if kind == "row":
        return Candidates(np.zeros((1, rows, 1), np.uint8), np.ones(1, "f4"), INT4)
    if kind == "pairs":
        picks = np.arange(3 * rows * width // 32, dtype="i4").reshape(3, rows, -1)
        pairs = np.array([[0.5], [4]], "f4") * (1 + noise(2, picks.size) / 10)
        return Candidates(picks, pairs, CodeRange(32, 0, 15))
    table, default = (TABLE, 0x50) if kind == "levels" else (None, 0x38)
    picks = np.full((rows, width // 16), default, np.uint8)
    return Neighbours(picks, 1, (-2, 1, 3), E2M1, table).candidates()


@pytest.mark.parametrize("rows", [1, 16, 35])
@pytest.mark.parametrize(
    ("kind", "width"), [("row", 7), ("row", 149), ("scales", 144), ("levels", 144), ("pairs", 160)]
)
def test_gptq_with_ragged_ends(kind, width, rows):
    values, row_scales = noise(rows, width), np.full((rows, 1), 0.375, np.float32)
    candidates = gptq_candidates(kind, rows, width)
    steps, (ours, intact) = gptq_steps(width, 64), fenced(values)
    picks = OURS.gptq_round(ours, row_scales, steps, candidates)
    expected = REFERENCE.gptq_round(values, row_scales, steps, candidates)
    # The sums differ in their last digits, which can flip one rounding and the rest of its row.
    same = np.isclose(ours, values, atol=1e-5).all(1) & (picks == expected).all(1)
    assert same.sum() >= rows - rows // 16 and intact()


def test_arrays_that_a_kernel_would_overrun_are_refused():
    values, one = noise(4, 32), np.ones((1, 1), np.float32)
    with pytest.raises(TypeError, match="contiguous"):
        OURS.block_amax(values[:, :16], (1, 8))
    with pytest.raises(ValueError, match="not one for each 16"):
        OURS.search(values, one, Neighbours(np.ones((4, 3), np.uint8), 6, (1,), E2M1))
    with pytest.raises(ValueError, match="not whole runs"):
        OURS.rotate(values, 64)


@pytest.mark.parametrize("dtype", ["f8", "i1", "i4"])
def test_other_dtypes_are_not_taken_for_float16(dtype):
    usual, other = noise(1, 3), np.ones((1, 3), dtype)
    for values, out in (usual, other), (other, usual):
        with pytest.raises(TypeError, match="takes no values of"):
            OURS.cast(values, out)


@pytest.mark.parametrize("test", [operator.eq, operator.ne, operator.lt])
def test_a_kernel_cannot_branch_in_python_on_its_data(test):
    @kernel
    def branching(values):
        if test(values[0], 1):
            values[0] = 7

    with pytest.raises(TypeError, match="only when the kernel runs"):
        branching(np.ones(1, np.float32))


def test_scratch_memory_is_used_again_only_when_no_view_is_left():
    first = OURS.scratch((4, 8), np.float32)
    view, address = first[1:].view(np.uint8).ravel(), first.ctypes.data
    del first
    second = OURS.scratch((4, 8), np.float32)
    assert not np.shares_memory(second, view)
    del view
    assert OURS.scratch((9, 8), np.uint8).ctypes.data == address


def test_no_two_dtypes_share_a_cache_index(tmp_path):
    """Two processes that wrote to one index at once would swap their code."""
    code = """if True:
        import numpy as np
        from weightpress.kernels.cpu import NumbaBackend
        for dtype in "u2", "f2":
            NumbaBackend().block_amax(np.ones((1, 4), dtype), (1, 4))
    """
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=tmp_path, check=True)
    assert len(list(tmp_path.rglob("*amax*.nbi"))) == len(list(tmp_path.rglob("*amax*.nbc"))) == 2


def test_a_plain_processor_gives_the_same_file_and_its_kernels_are_cached(model, run, tmp_path):
    """With numba's "generic", an x86 has only SSE2."""
    flags = ["quantize", model, "--format", "w4a8", "--backend", "numba", "--overwrite", "-o"]
    here, there = tmp_path / "here.safetensors", tmp_path / "there.safetensors"
    assert run(*flags, here)[0] == 0
    settings = {"CPU_NAME": "generic", "CACHE_DIR": str(tmp_path / "cache"), "DEBUG_CACHE": "1"}
    environment = os.environ | {f"NUMBA_{name}": value for name, value in settings.items()}
    for compiles in (True, False):
        command = [sys.executable, "-m", "weightpress", *flags, there]
        log = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
        assert ("data saved" in log, "data loaded" in log) == (compiles, not compiles)
        assert there.read_bytes() == here.read_bytes()
