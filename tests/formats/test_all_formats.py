"""Every format that we write: against comfy-kitchen's decoders, across backends, and by effort."""

import numpy as np
import pytest
import torch
from helpers import declaration_of, decoded, noise, raw, read, relative_error
from one_layer import ERRORS, LAYER, NAME, kitchen, kitchen_decodes, quantized

import weightpress as wp
from weightpress.core.formats.w4a8 import CODEBOOK

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From Triton's interpreter.


@pytest.mark.parametrize("columns", [256, 320])
@pytest.mark.parametrize("effort", ["fast", "best"])
@pytest.mark.parametrize("format", ERRORS)
def test_kitchen_decodes_it_as_we_do(tmp_path, small_chunks, format, effort, columns):
    weight = noise(160, 768 if columns == 320 and format.endswith("a8") else columns)
    report = quantized(tmp_path, weight, format, effort)
    assert report.tensors[0].format == format
    theirs = kitchen_decodes(read(report.output))
    torch.testing.assert_close(theirs, decoded(report.output)[NAME], rtol=0, atol=1e-7)
    assert report.error == pytest.approx(relative_error(theirs, weight), rel=1e-3)
    assert report.error < ERRORS[format][effort == "best"]


def hard_weights():
    random = torch.Generator().manual_seed(0)
    outlier, sparse = (
        noise(32, 256),
        noise(32, 256) * (torch.rand(32, 256, generator=random) < 0.01),
    )
    outlier[3, 5] = 3000
    heavy = noise(32, 256) * torch.exp(3 * torch.randn(32, 256, generator=random)).bfloat16()
    return {
        "gaussian": noise(32, 256), "outlier": outlier, "sparse": sparse, "heavy": heavy,
        "zeros": noise(32, 256) * 0, "ones": torch.ones(32, 256).half(),
        "tiny": noise(32, 256).float() * 1e-36, "huge": noise(32, 256).float() * 1e30,
    }  # fmt: skip


@pytest.mark.parametrize("format", ERRORS)
def test_backends_give_the_same_bytes_at_fast(tmp_path, fast_backend_name, format):
    for weight in hard_weights().values():
        ours, reference = (
            quantized(tmp_path, weight, format, "fast", b) for b in (fast_backend_name, "torch")
        )
        assert ours.output.read_bytes() == reference.output.read_bytes()


@pytest.mark.parametrize("format", ERRORS)
def test_searches_repeat_and_agree_across_backends(tmp_path, backend_name, format):
    first = quantized(tmp_path, noise(32, 256), format, "best", backend_name).output.read_bytes()
    again = quantized(tmp_path, noise(32, 256), format, "best", backend_name)
    assert again.output.read_bytes() == first
    other = "numba" if backend_name == "torch" else "torch"
    assert again.error == pytest.approx(
        quantized(tmp_path, noise(32, 256), format, "best", other).error, rel=1e-3
    )


@pytest.mark.parametrize("kind", hard_weights())
@pytest.mark.parametrize("format", ERRORS)
def test_best_is_never_worse_than_fast(tmp_path, format, kind):
    weight = hard_weights()[kind]
    fast, best = (
        (
            kitchen_decodes(read(quantized(tmp_path, weight, format, effort).output)).double()
            - weight
        ).norm()
        for effort in ("fast", "best")
    )
    size = weight.double().norm()
    assert best <= fast + 1e-6 * size and fast <= 0.3 * size


@pytest.mark.parametrize("format", ERRORS)
def test_nan_is_an_error(tmp_path, backend_name, format):
    weight = noise(32, 256)
    weight[3, 200] = torch.nan
    with pytest.raises(wp.WeightpressError, match=r"NaN at \[3, 200\]"):
        quantized(tmp_path, weight, format, "best", backend_name)


def test_the_plain_recipes_are_kitchens(tmp_path):
    weight = noise(160, 256, dtype=torch.float32)
    weight[0, :32], weight[1, :32], weight[2, :32] = 0, 0.875, 0.8751
    for format, (codes, scale) in {
        "int8": kitchen.quantize_int8_rowwise(weight),
        "mxfp8": kitchen.quantize_mxfp8(weight),
    }.items():
        ours = read(quantized(tmp_path, weight, format).output)
        assert raw(ours[NAME]) == raw(codes) and raw(ours[f"{NAME}_scale"])[1:] == raw(scale)[1:]


@pytest.mark.parametrize("group", [4, 16, 64, 256, 1024])
def test_rotation_is_the_specified_matrix(backend, group):
    i, j = np.indices((group, group))
    threes = sum(
        (i >> shift & 3) + (j >> shift & 3) == 3 for shift in range(0, group.bit_length() - 1, 2)
    )
    rows, out = np.eye(group, dtype=np.float32)[-40:], np.empty((min(group, 40), group), np.float32)
    backend.cast(backend.rotate(rows, group), out)
    np.testing.assert_array_equal(out, ((-1.0) ** threes / group**0.5)[-40:])


def test_a_layer_that_is_not_gaussian_gets_its_own_codebook(tmp_path):
    from weightpress.kernels import choose_backend

    signs = noise(64, 256).sign().float() + noise(64, 256, seed=1)
    weight = torch.from_numpy(choose_backend("numba")[0].rotate(signs.numpy(), 256))
    for layer, own in ((weight, True), (noise(64, 256), False)):
        codebook = read(quantized(tmp_path, layer, "w4a8", "best").output)[f"{NAME}_codebook"]
        assert np.array_equal(codebook, CODEBOOK) != own


@pytest.mark.parametrize(
    ("format", "columns", "result", "rotation"),
    [
        ("int8-convrot", 272, "int8-convrot", 16),
        ("int8-convrot", 260, "int8", None),
        ("mxfp8", 272, "fp8", None),
        ("w4a4", 272, "int8-convrot", 16),
        ("w4a8", 320, "int8-convrot", 64),
        ("w4a8", 260, "int8", None),
        ("w6a8", 320, "int8-convrot", 64),
        ("nvfp4", 272, "fp8", None),
        ("w6a8", 272, "int8-convrot", 16),
    ],
)
def test_widths_that_a_format_cannot_divide(tmp_path, format, columns, result, rotation):
    report = quantized(tmp_path, noise(32, columns), format)
    assert report.tensors[0].format == result
    assert ("needs a multiple of" in str(report)) == (result != format)
    assert declaration_of(read(report.output), LAYER).get("convrot_groupsize") == rotation
    assert relative_error(kitchen_decodes(read(report.output)), noise(32, columns)) < 0.08
