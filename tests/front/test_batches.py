"""Several inputs and several formats in one command."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
from helpers import block_model, noise, write

import weightpress as wp
from weightpress.core.containers import shards
from weightpress.core.disk.reader import Reader

FORMATS = {
    "fp8": "fp8_scaled.safetensors",
    "nvfp4": "nvfp4.safetensors",
    "w4a8": "w4a8.safetensors",
    "q4_k": "Q4_K.gguf",
}


@pytest.fixture
def models(tmp_path):
    other = {name: 2 * tensor for name, tensor in block_model().items()}
    pairs = ("a [v1]", block_model()), ("b", other)
    return [write(tmp_path / "in" / f"{name}.safetensors", tensors) for name, tensors in pairs]


def statuses(output):
    return [line.split()[0] for line in output[output.index("Status ") :].splitlines()[1:]]


def test_the_files_have_the_bytes_of_single_runs(run, models, tmp_path, small_chunks):
    code, out, _ = run("quantize", *models, "--format", ",".join(FORMATS), "-o", tmp_path / "out")
    assert code == 0 and statuses(out) == ["written"] * 8
    for model in models:
        for format, ending in FORMATS.items():
            single = wp.save(wp.quantize(wp.load(model), format)).output
            assert (tmp_path / "out" / f"{model.stem}_{ending}").read_bytes() == single.read_bytes()


def test_the_formats_go_through_the_input_together(run, tmp_path, monkeypatch):
    layers = {f"blocks.{n:02}.attn.weight": noise(256, 256, seed=n) for n in range(40)}
    model, offsets, read = write(tmp_path / "m.safetensors", layers), [], Reader.read

    def recording(self, file, offset, count):
        offsets.extend([offset] if count > 100_000 else [])
        return read(self, file, offset, count)

    monkeypatch.setattr(Reader, "read", recording)
    monkeypatch.setattr("weightpress.kernels.cpu.NumbaBackend.threads", 1)
    assert run("quantize", model, "--format", "fp8 int8,q8_0")[0] == 0
    assert len(offsets) >= 120 and offsets == sorted(offsets)


def test_a_wildcard_can_be_run_again(run, models):
    command = "quantize", models[0].with_name("*.safetensors"), "--format", "fp8,int8"
    assert statuses(run(*command)[1]) == ["written"] * 4
    models[1].with_name("b_int8.safetensors").unlink()
    code, out, _ = run(*command, "--skip-existing")
    assert code == 0 and statuses(out) == ["skipped"] * 3 + ["written"]
    code, out, errors = run(*command, "--skip-existing", "--keep", "blocks.0")
    assert code == 1 and statuses(out) == ["failed"] * 4 and "exists already" in errors


def test_a_wildcard_takes_brackets_as_they_are_and_shards_once(run, models, tmp_path):
    wp.save(wp.load(models[0]), tmp_path / "in" / "a [v1] split.safetensors", shard_size="200kB")
    code, out, _ = run("quantize", tmp_path / "in" / "a [v1]*", "-o", tmp_path / "out")
    assert code == 0 and statuses(out) == ["written"] * 2


def test_a_failure_does_not_stop_the_others(run, models, tmp_path):
    too_large = block_model()
    too_large["blocks.1.attn.weight"][3, 3] = 1e9
    inputs = write(tmp_path / "large.safetensors", too_large), tmp_path / "none", models[0]
    flags = "--format", "q8_0,fp8", "-o", tmp_path / "out", "--report", tmp_path / "all.json"
    code, out, errors = run("quantize", *inputs, *flags)
    assert statuses(out) == ["failed", "written", "failed", "failed", "written", "written"]
    assert code == 1 and "too large for gguf Q8_0" in errors and "3 of 6 outputs failed" in errors
    assert errors.count("no such file") == 1 and len(list((tmp_path / "out").iterdir())) == 3
    text = (tmp_path / "all.json").read_text()
    assert json.loads(text)["failures"][0]["job"] == "large.safetensors to q8_0"
    assert tmp_path.name not in text


def test_two_outputs_with_one_name_are_refused(refused, models, tmp_path):
    twin = write(tmp_path / "other" / "b.safetensors", block_model())
    assert "two outputs" in refused("quantize", *models, twin, "-o", tmp_path / "out")
    assert "one name" in refused("quantize", *models, "-o", tmp_path / "out.safetensors")


def test_too_little_room_for_the_whole_batch_is_refused(refused, models, monkeypatch):
    room = SimpleNamespace(free=models[0].stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: room)
    assert "the batch needs" in refused("quantize", *models)


def test_a_dry_run_writes_nothing(run, models, tmp_path):
    code, out, _ = run("quantize", *models, "--dry-run", "-o", tmp_path / "out")
    assert code == 0 and statuses(out) == ["planned"] * 2 and not (tmp_path / "out").exists()


def test_each_output_has_its_report_and_one_page_compares_them(run, models, tmp_path, browser):
    page_path = tmp_path / "all.html"
    run("quantize", *models, "--format", "fp8,int8,w4a8", "--report", page_path, "--report-each")
    assert len(list(models[0].parent.glob("*.html"))) == 6
    page = browser.new_page()
    page.goto(page_path.as_uri())
    assert page.locator("td.name").all_text_contents()[:2] == [
        "a [v1]_fp8_scaled.safetensors",
        "a [v1]_int8.safetensors",
    ]
    assert page.locator(".point").count() == 6 and page.locator("svg").count() == 2
    page.close()


def test_a_named_input_is_never_replaced(run, refused, models):
    download = models[1].with_name("b_fp8_scaled.safetensors")
    wp.save(wp.quantize(wp.load(models[0])), download)
    assert "is the input" in refused("quantize", models[1], download, "--overwrite")
    write(download, block_model())  # A wildcard leaves out only what weightpress wrote.
    assert "is the input" in refused("quantize", models[1].with_name("b*"), "--overwrite")


@pytest.mark.parametrize("name", ["index.html", "figures.json"])
@pytest.mark.parametrize("formats", ["fp8", "fp8,q8_0"])
def test_skipping_replaces_only_our_own_report(run, refused, models, tmp_path, name, formats):
    page = tmp_path / name
    command = "quantize", models[1], "--format", formats, "--report", page, "--skip-existing"
    page.write_text('{"version": 1}')
    assert "exists already" in refused(*command)
    page.unlink()
    assert run(*command)[0] == run(*command)[0] == 0
    assert '"skipped":true' in page.read_text("utf-8").replace(": ", ":")
    assert '"error":0.02' in page.read_text("utf-8").replace(": ", ":")


def test_second_runs_work(run, models, tmp_path):
    command = "quantize", models[0].with_name("*.safetensors"), "--shard-size", "200kB"
    assert statuses(run(*command)[1]) == ["written"] * 2
    assert statuses(run(*command, "--skip-existing")[1]) == ["skipped"] * 2
    command = "quantize", models[1], "--format", "fp8,q8_0", "-o", tmp_path / "out", "--report-each"
    assert statuses(run(*command, "--dry-run")[1]) == ["planned"] * 2
    assert statuses(run(*command, "--skip-existing")[1]) == ["written"] * 2


def test_formats_that_lead_to_one_name(run, models):
    out = run("quantize", models[1], "--format", "recommended,int8-convrot", "--gpu", "3060")[1]
    assert statuses(out) == ["written"]
    assert run("quantize", models[1], "--format", "int8-convrot,w4a8", "--size", "450kB")[0] == 0
    names = sorted(path.stem for path in models[1].parent.glob("b_*"))
    assert names == ["b_int8_convrot", "b_mixed_int8_convrot", "b_mixed_w4a8"]


def test_a_failed_commit_does_not_taint_the_output_before_it(run, models, monkeypatch):
    rename = os.replace

    def refuse_int8(source, target):
        if "int8" in str(target):
            raise PermissionError(13, "Access is denied")
        rename(source, target)

    monkeypatch.setattr(os, "replace", refuse_int8)
    code, out, _ = run("quantize", models[1], "--format", "fp8,int8,nvfp4")
    assert code == 1 and statuses(out) == ["written", "failed", "written"]


def test_a_killed_batch_does_not_count_its_own_leftovers(run, models, monkeypatch):
    (work := models[0].with_name(".weightpress-0123abcd")).mkdir()
    (work / "0.partial").write_bytes(b"left by a killed run")
    usage = shutil.disk_usage

    def tight(path):
        return SimpleNamespace(free=0) if (work / "0.partial").exists() else usage(path)

    monkeypatch.setattr(shutil, "disk_usage", tight)
    assert statuses(run("quantize", *models)[1]) == ["written"] * 2


def test_a_batch_examines_its_folders_files_in_proportion(run, tmp_path, monkeypatch):
    sound, calls, counts = shards.unsharded_name, [], []
    monkeypatch.setattr(shards, "unsharded_name", lambda name: calls.append(name) or sound(name))
    for count in (4, 40):
        for number in range(count):
            write(
                tmp_path / f"in{count}" / f"m{number}.sft", {"blocks.0.a.weight": noise(256, 256)}
            )
        calls.clear()
        assert run("quantize", tmp_path / f"in{count}" / "*.sft", "--format", "fp8,int8")[0] == 0
        counts.append(len(calls))
    assert counts[1] < 11 * counts[0]
