"""With a fault in any one kernel, no wrong file gets its name."""

import functools

import numpy as np
import pytest
import torch
from helpers import decoded, noise, read, read_gguf, relative_error, write

import weightpress as wp
from weightpress import kernels
from weightpress.core.disk.sink import Sink
from weightpress.kernels.backend import Backend
from weightpress.kernels.cpu import NumbaBackend
from weightpress.kernels.fused import FusedKernels
from weightpress.kernels.groups import GroupKernels, Multiples
from weightpress.kernels.reference import TorchBackend

NAME = "blocks.0.a.weight"
WEIGHT = noise(64, 256)
JOBS = {
    "block_amax": ["fp8", "int8", "mxfp8", "nvfp4", "w4a8"],
    "encode": ["fp8", "nvfp4", "w4a4", "w4a8", "from w4a8"],
    "errors": ["w4a4"],
    "encode_levels": ["w4a8"],
    "pack_plane": ["w4a8", "w5a8"],
    "search": ["nvfp4", "w6a8"],
    "gptq_round": ["calibrated fp8", "calibrated nvfp4", "calibrated q4_k"],
    "decode": ["from nvfp4", "from w4a8"],
    "decode_elements": ["from fp8", "int8 from fp8", "int8 through fp8"],
    "rotate": ["int8-convrot", "w4a8", "from int8-convrot"],
    "cast": ["from int8-convrot", "calibrated fp8"],
    "distance": ["calibrated fp8"],
    "groups.fit": ["q8_0", "q4_0"],
    "groups.search": ["q4_k"],
    "groups.encode": ["q8_0", "q4_k"],
    "groups.pack": ["q4_0", "q3_k"],
    "fused.rows": ["int8", "int8-convrot", "w4a4"],
    "fused.levels": ["w4a8", "w5a8"],
    "fused.unrotate": ["from int8-convrot", "from w4a8"],
    "fused.fp4": ["nvfp4"],
}
"""For each operation of a backend, jobs that use it."""
FAULTS = {
    "shifted": lambda array: np.roll(array, 1, -1),
    "halved": lambda array: array / 2 if array.dtype.kind == "f" else array // 2,
    "zeroed": lambda array: 0 * array,
}


def test_every_kernel_has_a_job():
    group_kernels = {f"groups.{name}" for name in GroupKernels.__abstractmethods__}
    fused_kernels = {f"fused.{name}" for name in FusedKernels.__abstractmethods__}
    assert JOBS.keys() >= Backend.__abstractmethods__ | group_kernels | fused_kernels


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    source = write(folder / "m.safetensors", {NAME: WEIGHT})
    module = torch.nn.Module()
    module.blocks = torch.nn.ModuleList([torch.nn.ModuleDict({"a": torch.nn.Linear(256, 64)})])
    module.blocks[0]["a"].weight.data = WEIGHT.float()
    recorder = wp.Recorder(module, probes=0)
    with recorder.recording():
        module.blocks[0]["a"](noise(2048, 256, seed=1).float())

    @functools.cache
    def stored_as(format):
        return wp.save(wp.quantize(wp.load(source), format, preset="all")).output

    def checkpoint(job):
        match job.split():
            case ["from", format]:
                return wp.dequantize(wp.load(stored_as(format)))
            case [format, "from", first]:
                return wp.quantize(wp.load(stored_as(first)), format, preset="all")
            case [format, "through", first]:
                return wp.quantize(checkpoint(first), format, preset="all")
            case ["calibrated", format]:
                options = {"preset": "all", "calibration": recorder.snapshot()}
                return wp.quantize(wp.load(source), format, **options)
        return wp.quantize(wp.load(source), job, preset="all")

    return checkpoint


def true_error(path):
    if path.suffix == ".gguf":
        return relative_error(read_gguf(path)[1][NAME], WEIGHT)
    return relative_error(decoded(path)[NAME], WEIGHT)


def break_kernel(patch, backend, operation, fault):
    """Apply the fault to the array that the operation returns, or else to the one it writes."""
    part, _, name = operation.rpartition(".")
    owner = type(getattr(backend, part) if part else backend)
    if not part:  # Otherwise the fused kernels would run in its place.
        patch.setattr(owner, "fused", None)
    sound, calls = getattr(owner, name), []

    def faulty(self, *arguments):
        calls.append(name)
        result = sound(self, *arguments)
        if name == "distance":
            return type(result)(0, result.signal)
        if isinstance(result, Multiples):
            return result._replace(counts=np.ascontiguousarray(fault(result.counts)))
        if isinstance(result, torch.Tensor):
            return torch.from_numpy(fault(result.cpu().numpy())).to(result.device)
        if isinstance(result, np.ndarray) and name != "gptq_round":
            return np.ascontiguousarray(fault(result))
        written = arguments[0 if name == "gptq_round" else -1]
        written[:] = fault(written)
        return result

    patch.setattr(owner, name, faulty)
    return calls


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("operation", "job"), [(o, job) for o in JOBS for job in JOBS[o]])
def test_a_faulty_kernel_writes_no_wrong_file(files, backend, operation, job, tmp_path):
    if operation.startswith("fused.") and not backend.fused:
        pytest.skip("this backend has no fused kernels")
    checkpoint = files(job)
    output = tmp_path / ("out.gguf" if job.split()[-1][0] == "q" else "out.safetensors")
    usual = true_error(wp.save(checkpoint, output, backend="numba").output)
    output.unlink()
    refused = []
    for kind, fault in FAULTS.items():
        with pytest.MonkeyPatch.context() as patch:
            calls = break_kernel(patch, backend, operation, fault)
            patch.setitem(kernels.BACKENDS, backend.name, lambda: backend)
            try:
                wp.save(checkpoint, output, backend=backend.name)
            except wp.WeightpressError as error:
                assert "backend is faulty" in str(error) and not list(tmp_path.iterdir())
                refused.append(kind)
        assert calls
        if output.exists():  # Some faults do little harm, such as a shift of a single scale.
            assert true_error(output) < 1.3 * usual, kind
            output.unlink()
    assert refused or operation in ("errors", "groups.fit")


@pytest.fixture
def gpu(monkeypatch):
    """Stands in for a GPU that auto takes."""

    class Gpu(NumbaBackend):
        name, device, fused = "triton", "cuda:0", None

    monkeypatch.setitem(kernels.BACKENDS, "triton", Gpu)
    monkeypatch.setattr(kernels, "gpu_is_started", lambda: True)
    monkeypatch.setattr(kernels, "find_spec", lambda name: True)
    return Gpu


def fail_to_compile(*arguments):
    raise RuntimeError("ptxas fatal: unsupported\nmore lines")


@pytest.mark.parametrize("fault", ["shifted", "does not compile"])
def test_auto_goes_on_with_the_cpu_and_says_so(model, gpu, fault, tmp_path):
    plan = wp.quantize(wp.load(model), "w4a8")
    right = wp.save(plan, tmp_path / "right.safetensors", backend="numba")
    gpu.rotate = fail_to_compile
    if fault == "shifted":
        gpu.rotate = lambda *arguments: np.roll(NumbaBackend.rotate(*arguments), 1, 1)
    report = wp.save(plan)
    assert report.output.read_bytes() == right.output.read_bytes() and report.backend == "numba"
    assert "triton on cuda:0 backend is faulty" in str(report) and "again with numba" in str(report)


def test_a_fault_in_one_late_layer_is_found(tmp_path, monkeypatch, small_chunks):
    """The rehearsal cannot see this fault, and the kernel's own sums do not show it."""
    layers = {f"blocks.{n}.a.weight": noise(256, 256, seed=n) for n in range(3)}
    source, sound = write(tmp_path / "m.safetensors", layers), NumbaBackend.encode
    last_row = layers["blocks.2.a.weight"][-1].view(torch.uint16).numpy()

    def encode(self, values, *arguments):
        loss = sound(self, values, *arguments)
        if np.array_equal(values[-1], last_row):
            arguments[-1][-1] = 0
        return loss

    monkeypatch.setattr(NumbaBackend, "encode", encode)
    with pytest.raises(wp.WeightpressError, match=r"blocks\.2\.a\.weight.*backend is faulty"):
        wp.save(wp.quantize(wp.load(source)), backend="numba")
    report = wp.save(wp.quantize(wp.load(source)))
    assert report.backend == TorchBackend().label and report.error < 0.03


def test_the_check_reads_what_reached_the_file(model, monkeypatch):
    sound = Sink.write

    def write_reversed(self, offset, data):
        sound(self, offset, data if isinstance(data, bytes) else data[::-1].copy())

    monkeypatch.setattr(Sink, "write", write_reversed)
    with pytest.raises(wp.WeightpressError, match="has an error of 14"):
        wp.save(wp.quantize(wp.load(model)))


def test_a_comfyui_without_triton_gets_no_warning(model, monkeypatch):
    monkeypatch.setattr(kernels, "gpu_is_started", lambda: True)
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    monkeypatch.setitem(kernels.BACKENDS, "triton", lambda: __import__("no_such_triton"))
    report = wp.save(wp.quantize(wp.load(model), "nvfp4"))
    assert report.backend == "numba" and all(note.is_note for note in report.notes)


@pytest.mark.parametrize("format", ["fp8", "int8", "int8-convrot", "nvfp4", "w4a4", "w3a8", "q2_k"])
def test_weights_that_are_hard_to_quantize_are_no_fault(tmp_path, format, small_chunks):
    hard = noise(256, 256).float()
    hard[0] *= 1e-9
    hard[128, 7], hard[-1], hard[-2, ::2] = 900, 0, 1
    source = write(tmp_path / "m.safetensors", {NAME: hard.bfloat16()})
    report = wp.save(wp.quantize(wp.load(source), format, effort="fast"), backend="numba")
    result = read_gguf(report.output)[1] if format[0] == "q" else decoded(report.output)
    expected = relative_error(result[NAME], read(source)[NAME])
    assert report.error == pytest.approx(expected, rel=0.01)
