"""How long the recordings of calibrations are kept."""

import gc
import weakref

from comfy_server import until
from small_model import Model, inputs, record

import weightpress as wp
from weightpress.core.calibration.recorder import RecordedRuns
from weightpress.core.calibration.unfinished import load_runs, save_runs
from weightpress.nodes.comfy.recordings import Recordings


def use(recordings, key):
    recording = recordings.get(key, RecordedRuns)
    recordings.hold(key)
    recording.runs += 1
    return weakref.ref(recording)


def test_only_the_latest_recordings_are_kept():
    recordings = Recordings(most=2)
    first, second, _, third = (use(recordings, key) for key in "abac")
    assert (first().runs, second(), third().runs) == (2, None, 1)
    assert use(recordings, "b")().runs == 1
    assert recordings.was_lost("b") and not recordings.was_lost("c")


def test_an_abandoned_recording_frees_its_memory():
    recording = use(recordings := Recordings(idle_seconds=0.2), "a")
    assert recording().runs == 1
    until(lambda: recording() is None, seconds=10)
    use(recordings, "a")
    assert recordings.was_lost("a")


def test_a_recording_does_not_keep_its_model_alive():
    model = Model()
    recorded, weight = record(model, inputs(1, 8)).recorded, weakref.ref(model.blocks[0].q.weight)
    del model
    gc.collect()
    assert recorded.runs == 1 and weight() is None


def test_an_unfinished_recording_goes_on_wherever_the_pack_is_installed(tmp_path):
    model, path = Model(), tmp_path / "unfinished"
    whole, resumed = wp.Recorder(model), wp.Recorder(model)
    for seed in range(4):
        for recorder in (whole, resumed):
            with recorder.recording():
                model(inputs(seed, 64))
        save_runs(resumed.recorded, path)
        resumed.recorded = load_runs(path)
    assert b"weightpress" not in path.read_bytes()
    for name, recorder in {"a.safetensors": whole, "b.safetensors": resumed}.items():
        recorder.snapshot().save(tmp_path / name)
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()
