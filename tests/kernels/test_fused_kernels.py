"""A fused kernel gives the bytes and the loss of the single operations that it replaces."""

import numpy as np
import pytest

from weightpress.core.formats import FORMATS
from weightpress.core.formats.base import LayerSettings
from weightpress.kernels.cpu import NumbaBackend
from weightpress.kernels.plain import PLAIN

FUSED, SINGLE = NumbaBackend(), NumbaBackend()
SINGLE.fused = None
WIDTHS = {
    "int8": [1, 37, 512],
    "int8-convrot": [48, 192, 512],
    "w4a4": [192, 512],
    "nvfp4": [16, 48, 528],
    "w3a8": [768],
    "w4a8": [256, 768],
    "w5a8": [768],
    "w6a8": [768],
}


def odd_rows(width, dtype):
    random = np.random.default_rng(width)
    values = random.standard_normal((19, width), np.float32)
    values[:6] *= np.array([[0], [1e-40], [1e-6], [1e3], [1], [1]], np.float32)
    values[4], values[5, -1] = -0.5, 300
    values[6] *= random.random(width) < 0.05
    PLAIN.cast(values, stored := np.empty(values.shape, dtype))
    return stored


@pytest.mark.parametrize(("best", "dtype"), [(False, "u2"), (True, "u2"), (True, "f4")])
@pytest.mark.parametrize(("name", "width"), [(n, width) for n in WIDTHS for width in WIDTHS[n]])
def test_the_bytes_are_those_of_the_single_operations(name, width, best, dtype):
    format, values = FORMATS[name].for_width(width), odd_rows(width, dtype)
    settings = LayerSettings(best, 4000.0 if format.needs_amax else None)
    expected = format.encoded(values, settings, SINGLE)
    parts = {role: np.full_like(part, 1) for role, part in expected.items()}
    loss = format.encode(values, settings, parts, FUSED)
    for role, part in parts.items():
        assert part.tobytes() == expected[role].tobytes(), role
    assert loss == format.encode(values, settings, expected, SINGLE)
    decoded = np.empty((2, *values.shape), dtype)
    for backend, out in zip((FUSED, SINGLE), decoded, strict=True):
        format.decode(parts, out, backend)
    assert decoded[0].tobytes() == decoded[1].tobytes()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", WIDTHS)
def test_a_value_that_is_not_finite_shows_in_the_loss(name, value):
    format, values = FORMATS[name], odd_rows(768, "f4")
    settings = LayerSettings(True, 4000.0 if format.needs_amax else None)
    parts = format.encoded(values, settings, SINGLE)
    values[9, 700] = value
    assert not format.encode(values, settings, parts, FUSED).finite


@pytest.mark.parametrize("name", WIDTHS)
def test_parts_of_another_size_are_refused(name):
    format, values = FORMATS[name], odd_rows(768, "f4")
    settings = LayerSettings(True, 4000.0 if format.needs_amax else None)
    parts = format.encoded(values, settings, SINGLE)
    for role in (role for role, part in format.layout(values.shape).items() if part.stripe == 1):
        with pytest.raises(ValueError, match="are not"):
            format.encode(values, settings, parts | {role: parts[role][1:]}, FUSED)
