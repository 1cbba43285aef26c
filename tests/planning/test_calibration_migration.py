"""A calibration of version 1 gets the damping and the rows that version 2 stores."""

import json

import numpy as np
import pytest
from helpers import FIXTURES, metadata_of, read, write

import weightpress as wp
from weightpress.core.calibration.statistics import KEY, as_array

VERSION_1, VERSION_2 = (
    FIXTURES / "released" / release / "calibration.safetensors"
    for release in ("b5495dd", "7520d26")
)
LAYER = "blocks.0.a"


def input_in(path):
    return wp.load_calibration(path).layers[LAYER].input


def test_the_rows_have_the_recorded_variances():
    statistics = input_in(VERSION_1)
    normalized = as_array(statistics.rows) / np.sqrt(statistics.measured().diagonal)
    expected = np.random.default_rng(0).standard_normal((32, 320), np.float32)
    np.testing.assert_allclose(normalized, expected, rtol=1e-6)
    assert not statistics.held_out and not statistics.is_of_one_prompt


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("samples", "damping"), [(0, 4.05), (1, 4.05), (10**9, 0.05)])
def test_fewer_samples_give_more_damping(tmp_path, version, samples, damping):
    document = json.loads(metadata_of(VERSION_1)[KEY]) | {"version": version}
    document["layers"][LAYER]["samples"] = samples
    path = write(tmp_path / "c.safetensors", read(VERSION_1), {KEY: json.dumps(document)})
    assert input_in(path).damping == pytest.approx(damping, abs=1e-5)


def test_a_saved_copy_opens_with_the_same_statistics(tmp_path):
    wp.load_calibration(VERSION_1).save(path := tmp_path / "copy.safetensors")
    original, copy = input_in(VERSION_1), input_in(path)
    assert copy.damping == original.damping
    assert np.array_equal(as_array(copy.rows), as_array(original.rows))


def test_version_2_keeps_what_it_recorded():
    statistics = input_in(VERSION_2)
    assert statistics.damping == json.loads(metadata_of(VERSION_2)[KEY])["layers"][LAYER]["damping"]
    recorded = read(VERSION_2)[f"{LAYER}.rows"].float().numpy()
    assert np.array_equal(as_array(statistics.rows), recorded)
