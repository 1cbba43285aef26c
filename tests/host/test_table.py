"""Every real-size header, planned by the table and by the host, and judged by the stock loaders.

Each model gets one of the four formats. With ``EVERY_FORMAT`` set, it gets all of them.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from headers import headers, write_header
from make_table import TABLE, as_text, seen_in

import weightpress as wp
from weightpress.core.job import prepare
from weightpress.core.loaders import known_models as table
from weightpress.core.loaders.comfyui import ComfyUI
from weightpress.core.loaders.host_process import host_in
from weightpress.core.saving.options import SaveOptions

ROOT, PYTHON = os.environ.get("COMFYUI_ROOT"), os.environ.get("COMFYUI_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(not ROOT, reason="set COMFYUI_ROOT to run the host tests")
FORMATS = ["fp8", "int8-convrot", "nvfp4", "w4a8"]


@pytest.fixture(scope="module")
def host():
    with host_in(Path(ROOT), PYTHON) as host:
        yield host


@pytest.fixture(scope="module")
def judge():
    command = [PYTHON, "-c", Path(__file__).with_name("judge.py").read_text()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:

        def judge(path, route):
            request = [str(path), *route.partition(":")[::2]]
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(next(line for line in process.stdout if line[:5] == "REPLY")[5:])

        yield judge


def laid_out(checkpoint, loader):
    """The layout, or None if the model is refused."""
    try:
        return prepare(checkpoint, SaveOptions(), loader).layout
    except wp.WeightpressError as error:
        assert "would load as noise" in str(error)
        return None


def write_layout(path, layout):
    (file,) = layout.files
    extras = {name: tensor for entry in file.entries for name, tensor in entry.extras.items()}
    declarations = {n: t.data.decode() for n, t in extras.items() if n.endswith("comfy_quant")}
    tensors = {n: (dtype, shape) for entry in file.entries for n, dtype, shape in entry.tensors()}
    metadata = {**file.metadata, "declarations": json.dumps(declarations)}
    return write_header(path, {"tensors": tensors, "metadata": metadata})


@pytest.mark.parametrize("name", headers())
@pytest.mark.needs_comfyui("0.33", "the models of the table")
def test_each_model_loads_with_every_scale_or_is_refused(tmp_path, monkeypatch, host, judge, name):
    path = write_header(tmp_path / "source.safetensors", headers()[name])
    source, number = wp.load(path), list(headers()).index(name)
    route = host.model(source.opened.weights, source.metadata, None).outcome["route"]
    before = None
    for format in FORMATS if os.environ.get("EVERY_FORMAT") else [FORMATS[number % 4]]:
        checkpoint = wp.quantize(source, format, tables=True)
        by_table = laid_out(checkpoint, ComfyUI())
        with monkeypatch.context() as patch:
            patch.setattr(table, "entries", lambda: ("", []))
            patch.setattr("weightpress.core.loaders.hazards.HAZARDS", ())
            by_host = laid_out(checkpoint, ComfyUI(host=host))
        assert (by_table is None) == (by_host is None) == ("refused" in headers()[name])
        if by_table is None:
            continue
        assert by_host.files[0].header.data == by_table.files[0].header.data
        assert (by_host.verdict.verdict, by_host.verdict.checked_by) == ("loads", "host")
        assert by_table.verdict.verdict == "loads" and not by_host.verdict.notes
        before = before or judge(path, route)
        assert "error" not in before
        layers = [e.weight for e in by_table.files[0].entries if e.weight.format.quantized]
        after = judge(write_layout(tmp_path / "result.safetensors", by_table), route)
        assert after == before | {"quantized": sorted(list(layer.shape) for layer in layers)}


@pytest.mark.parametrize("name", ["clip_l", "all-in-one SAM3.1+text", "Cascade B"])
@pytest.mark.needs_comfyui("0.33", "the models of the table")
def test_the_judge_and_the_host_see_a_wrong_file(tmp_path, host, judge, name):
    path = write_header(tmp_path / "source.safetensors", headers()[name])
    source = wp.load(path)
    model = host.model(source.opened.weights, source.metadata, None)
    layout = laid_out(wp.quantize(source, "nvfp4", target="any"), ComfyUI(host=host))
    assert (layout.verdict.verdict, layout.verdict.checked_by) == ("wrong", "host")
    before = judge(path, model.outcome["route"])
    after = judge(write_layout(tmp_path / "result.safetensors", layout), model.outcome["route"])
    assert after | {"quantized": []} != before


@pytest.mark.needs_comfyui("0.33", "the models of the table")
def test_the_table_is_what_the_host_says(host):
    assert as_text(seen_in(host, headers())) == TABLE.read_text()


@pytest.mark.needs_comfyui("0.33", "the models of the table")
def test_the_table_has_every_model_class_and_encoder_type():
    code = """
import comfy.cli_args; comfy.cli_args.args.cpu = True
import comfy.sd, comfy.supported_models
print(*(m.__name__ for m in comfy.supported_models.models), *(m.name for m in comfy.sd.TEModel))
"""
    names = subprocess.check_output([PYTHON, "-c", code], cwd=ROOT, text=True).splitlines()[-1]
    listed = {m for entry in table.entries()[1] for some in entry.models.values() for m in some}
    assert len(names.split()) > 130 and set(names.split()) <= listed
