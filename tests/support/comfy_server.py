"""A real ComfyUI server on loopback, with the pack and the probe nodes installed."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import pytest
from helpers import metadata_of, read
from host_marks import NODE_RUNS

PACK = "weight press.v1"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class WorkflowFailed(Exception):
    pass


class Server:
    def __init__(self, base, port):
        self.base, self.url = base, f"http://127.0.0.1:{port}"
        self.models = base / "models" / "diffusion_models"

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        try:
            with HTTP.open(self.url + path, data, timeout=60) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise WorkflowFailed(error.read().decode()) from None

    def choices(self, node, name):
        inputs = self.call(f"/object_info/{node}")[node]["input"]
        return (inputs["required"] | inputs.get("optional", {}))[name][0]

    def queue(self, **nodes):
        """Each node is (class, inputs); an input [name, slot] is a link."""
        prompt = {
            key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()
        }
        return self.call("/prompt", {"prompt": prompt})["prompt_id"]

    def wait(self, prompt):
        entry = until(lambda: self.call(f"/history/{prompt}").get(prompt))
        for kind, detail in entry["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise WorkflowFailed(
                    f"{detail['node_type']}: {detail.get('exception_message', kind)}"
                )
        return entry["outputs"]

    def run(self, **nodes):
        return self.wait(self.queue(**nodes))

    def make(self, family):
        name = f"tiny_{family}.safetensors"
        if not (self.models / name).exists():
            self.run(make=("ProbeMake", {"family": family, "name": name}))
        return self.models / name

    def sample(self, name, loader="UNETLoader", **between):
        """Load with a stock loader and sample: the latent, the weights, the quantized layers."""
        inputs = {
            "UNETLoader": {"unet_name": name, "weight_dtype": "default"},
            "UnetLoaderGGUF": {"unet_name": name},
        }.get(loader, {"ckpt_name": name})
        dump, model = f"{uuid.uuid4()}.safetensors", [["loader", *between][-1], 0]
        sampler = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
        links = {
            "positive": ["inputs", 0],
            "negative": ["inputs", 0],
            "latent_image": ["inputs", 1],
        }
        self.run(
            loader=(loader, inputs),
            **between,
            inputs=("ProbeInputs", {"model": model}),
            sampler=("KSampler", {"model": model, "denoise": 1, **sampler, **links}),
            dump=("ProbeDump", {"model": model, "latent": ["sampler", 0], "name": dump}),
        )
        weights = read(self.base / "output" / dump)
        layers = json.loads(metadata_of(self.base / "output" / dump)["layers"])
        return weights.pop("latent"), weights, layers


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "ComfyUI did not get there in time"
        time.sleep(0.02)
    return result


def root_in(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to a ComfyUI checkout to run the host tests")
    return os.environ[variable]


@contextlib.contextmanager
def serve(variable, base, frontend=None, arguments=(), root=None):
    """``arguments`` are added to the server's command line, and ``root`` is a changed copy."""
    root = root or root_in(variable)
    packs = base / "custom_nodes"
    shutil.copytree(Path(__file__).parents[1] / "host" / "probe", packs / "probe")
    if (
        variable == "COMFYUI_ROOT"
    ):  # The old release only loads our files, and runs no node of ours.
        ignored = shutil.ignore_patterns(".*", "tests", "build")
        shutil.copytree(Path(__file__).parents[2], packs / PACK, ignore=ignored)
        if gguf_pack := os.environ.get("COMFYUI_GGUF_ROOT"):
            shutil.copytree(gguf_pack, packs / "ComfyUI-GGUF")
    for kind in ("diffusion_models", "checkpoints", "text_encoders", "loras", "weightpress"):
        (base / "models" / kind).mkdir(parents=True)
    (base / "output").mkdir()
    extra = {"other": {"base_path": str(base / "drive_d"), "diffusion_models": "big"}}
    (base / "extra.yaml").write_text(json.dumps(extra))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    python = os.environ.get("COMFYUI_PYTHON", sys.executable)
    command = [os.environ.get(variable.replace("ROOT", "PYTHON"), python), "main.py", "--cpu"]
    command += ["--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
    command += ["--base-directory", base, "--extra-model-paths-config", base / "extra.yaml"]
    command += ["--database-url", "sqlite:///:memory:", *arguments]
    if frontend:
        command += ["--front-end-root", frontend]
    server, log = Server(base, port), base / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=root, stdout=output, stderr=output)

    server.pid = process.pid

    def answers():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return server.call("/system_stats")

    try:
        until(answers)
        yield server
    finally:
        process.kill()
        process.wait()
        if (runs := base / "node_runs.txt").exists():
            NODE_RUNS.update(runs.read_text().split())


def conversion(source, *steps, **save):
    """The nodes of Load -> steps -> Save."""
    nodes = {"load": ("LoadCheckpointFP8", {"ckpt_name": f"diffusion_models/{source}"})}
    for number, (kind, inputs) in enumerate(steps):
        nodes[f"step{number}"] = kind, {"checkpoint": [list(nodes)[-1], 0], **inputs}
    save = {"filename": "", "folder": "auto", "overwrite": False} | save
    return nodes | {"save": ("SaveSafetensors", {"checkpoint": [list(nodes)[-1], 0], **save})}
