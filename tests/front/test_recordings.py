"""How long the recordings of calibrations are kept."""

import gc
import weakref

from comfy_server import until
from small_model import Model, inputs, record

from weightpress.core.calibration.recorder import RecordedRuns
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
