"""Pickles as trainers save them. torch writes them, and nothing that they name is imported."""

import argparse
import collections
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest
import torch
from helpers import block_model, converted, noise, raw

import weightpress as wp
from weightpress.core.disk.reader import Reader


def bytes_of(tensors):
    return {name: raw(tensor.contiguous()) for name, tensor in tensors.items()}


def opened(path, **options):
    return bytes_of(converted(wp.load(path, **options)))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_trainers_objects_are_left_out(tmp_path, monkeypatch, zipped, protocol):
    module = types.ModuleType("lightning_callbacks")
    module.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": module.__name__})
    saved = {
        "callbacks": {module.ModelCheckpoint: {"best": np.float64(0.5)}},
        "arguments": argparse.Namespace(rate=1e-4, sizes={1, 2}),
        "history": collections.defaultdict(list, loss=[np.ones(3)]),
        "state_dict": collections.OrderedDict(block_model()),
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
        torch.save(saved, tmp_path / "a.ckpt", **options)
    allowed = torch.serialization.get_safe_globals()
    assert opened(tmp_path / "a.ckpt") == bytes_of(block_model())
    assert module.__name__ not in sys.modules
    assert torch.serialization.get_safe_globals() == allowed


def test_a_call_in_a_pickle_does_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran"), 1)

    torch.save({"state_dict": block_model(), "extra": Payload()}, tmp_path / "a.pt")
    assert opened(tmp_path / "a.pt") == bytes_of(block_model())
    assert not list(tmp_path.glob("ran*"))


def test_the_weights_are_found_under_any_key(tmp_path):
    layer = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(8)).sum().backward()
    optimizer.step()
    saved = {"epoch": 1, "model_state_dict": layer.state_dict(), "loss": torch.tensor(0.3)}
    torch.save(saved | {"optimizer": optimizer.state_dict()}, tmp_path / "a.pt")
    assert opened(tmp_path / "a.pt") == bytes_of(layer.state_dict())


def test_several_sets_of_weights_need_a_choice(model, tmp_path, refused, run):
    sets = {"params": {"a.weight": noise(4, 4)}, "params_ema": {"a.weight": noise(4, 4, seed=1)}}
    torch.save(sets, path := tmp_path / "a.pth")
    error = refused("convert", path)
    assert "params, params_ema" in error and "--weights-key" in error
    assert "params, params_ema" in refused("convert", path, "--weights-key", "ema")
    assert "only one set" in refused("convert", model, "--weights-key", "params")
    assert opened(path, weights_key="params_ema") == bytes_of(sets["params_ema"])
    assert run("inspect", path, "--weights-key", "params")[0] == 0


def test_the_usual_key_is_taken_and_the_others_are_named(tmp_path, run):
    torch.save({"model": block_model(), "ema": block_model()}, tmp_path / "a.pt")
    code, _, warning = run("convert", tmp_path / "a.pt")
    assert code == 0 and "other weights under ema" in warning


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_is_no_state_dict_is_named(tmp_path, refused):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "a.pt")
    assert "is a TorchScript" in refused("convert", tmp_path / "a.pt")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pt")
    assert "holds a torch.nn.modules.linear.Linear" in refused("convert", tmp_path / "a.pt")
    for value in (torch.eye(2).to_sparse(), np.eye(2)):
        torch.save({"a.weight": noise(2, 2), "b.weight": value}, tmp_path / "a.pt")
        assert "'b.weight'" in refused("convert", tmp_path / "a.pt")


def test_every_dtype_and_parameters(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 uint16 float16 float64 complex64 float8_e4m3fn"
    tensors = {name: (noise(3, 4) * 50).abs().to(getattr(torch, name)) for name in names.split()}
    tensors["parameter"] = torch.nn.Parameter(noise(2, 2), requires_grad=False)
    torch.save(tensors, tmp_path / "a.pt")
    stored = wp.load_safetensors(tmp_path / "a.pt")
    assert bytes_of(stored) == bytes_of(tensors)


def test_reading_a_pickle_imports_no_torch(tmp_path):
    torch.save(block_model(), tmp_path / "a.pt")
    code = "import sys, weightpress; weightpress.load('a.pt'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("band", [64, 1000, 1 << 20])
def test_views_of_any_strides(tmp_path, monkeypatch, band):
    monkeypatch.setattr("weightpress.core.containers.strided._BAND_BYTES", band)
    whole = noise(5, 14, 33)
    views = [whole.permute(*order) for order in ((2, 1, 0), (0, 2, 1), (1, 0, 2))]
    views += [whole[1:, ::3, 2::5], whole[:, 0, :1].expand(5, 70), whole[0, :, 0], whole[:1].mT]
    torch.save({str(number): view for number, view in enumerate(views)}, tmp_path / "a.pt")
    assert opened(tmp_path / "a.pt") == bytes_of({str(n): view for n, view in enumerate(views)})


def test_a_transposed_matrix_is_read_once_and_never_held_whole(tmp_path, monkeypatch):
    matrix, counts, plain_read = noise(4096, 4096), [], Reader.read_runs
    torch.save({"a.weight": matrix.T}, tmp_path / "a.pt")
    checkpoint = wp.load(tmp_path / "a.pt")
    wp.save(checkpoint)  # The first save also imports the backend.

    def counting_read(reader, file, offsets, runs):
        counts.append(sum(run.nbytes for run in runs))
        plain_read(reader, file, offsets, runs)

    monkeypatch.setattr(Reader, "read_runs", counting_read)
    monkeypatch.setattr("weightpress.kernels.cpu._MOST_THREADS", 2)
    monkeypatch.setattr("weightpress.core.containers.strided._BAND_BYTES", 4 << 20)
    monkeypatch.setattr("weightpress.core.disk.sink._BLOCK_BYTES", 1 << 18)
    tracemalloc.start()
    wp.save(checkpoint, overwrite=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(counts) <= 2 * matrix.nbytes and peak < 0.7 * matrix.nbytes


def test_a_stray_tensor_is_never_taken_for_the_model(tmp_path, refused):
    path, loss, layer = tmp_path / "a.pt", torch.tensor(0.5), torch.nn.Linear(2, 2)
    for found in ({"models": [block_model()]}, {"state": argparse.Namespace(net=block_model())}):
        torch.save(found | {"loss": loss}, path)
        assert opened(path) == bytes_of(block_model())
    torch.save({"model": layer, "confusion": torch.zeros(4, 4)}, path)
    assert "whole module" in refused("convert", path)
    torch.save({"optimizer": {"state": {0: block_model()}, "param_groups": []}, "loss": loss}, path)
    assert "no dict of weights" in refused("convert", path)
