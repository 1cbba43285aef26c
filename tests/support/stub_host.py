"""The little of ComfyUI that the nodes for files need, so that they run without a server."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import weightpress

KINDS = "diffusion_models checkpoints text_encoders diffusers vae controlnet clip_vision loras"


class StubHost:
    def __init__(self, base, monkeypatch):
        self.models, self.output = base / "models", base / "output"
        self.progress, self.cancelled = [], False
        self.paths = {kind: [str(self.models / kind)] for kind in KINDS.split()}
        folder_paths = SimpleNamespace(
            models_dir=str(self.models),
            folder_names_and_paths=self.paths,
            get_user_directory=lambda: str(base / "user"),
            get_output_directory=lambda: str(self.output),
            get_folder_paths=self.paths.__getitem__,
            add_model_folder_path=self._add_folder,
            recursive_search=self._search,
        )
        bar = SimpleNamespace(update_absolute=lambda *figures: self.progress.append(figures))
        formats = "float8_e4m3fn float8_e5m2 mxfp8 nvfp4 int8_tensorwise convrot_w4a4"
        parts = {
            "model_management": SimpleNamespace(
                get_torch_device=lambda: torch.device("cpu"),
                throw_exception_if_processing_interrupted=self._check_cancelled,
            ),
            "utils": SimpleNamespace(ProgressBar=lambda total: bar),
            "quant_ops": SimpleNamespace(QUANT_ALGOS=[*formats.split(), "asym_w4a8_int8"]),
        }
        monkeypatch.setitem(sys.modules, "folder_paths", folder_paths)
        monkeypatch.setitem(sys.modules, "comfy", SimpleNamespace(**parts))
        for name, part in parts.items():
            monkeypatch.setitem(sys.modules, f"comfy.{name}", part)

    def run(self, node_id, **inputs):
        """Run a node as ComfyUI does, with each widget's default. Gives its outputs and its UI."""
        node = weightpress.NODE_CLASS_MAPPINGS[node_id]
        types = node.INPUT_TYPES()
        declared = types["required"] | types.get("optional", {})
        assert inputs.keys() <= declared.keys()
        for name, (kind, options) in declared.items():
            if "default" in options:
                inputs.setdefault(name, options["default"])
            assert not isinstance(kind, list) or inputs[name] in kind
        result = getattr(node(), node.FUNCTION)(**inputs)
        result = result if isinstance(result, dict) else {"result": result}
        assert len(result.get("result", ())) == len(node.RETURN_TYPES)
        return SimpleNamespace(outputs=result.get("result", ()), ui=result.get("ui", {}))

    def load(self, path, **inputs):
        name = path.relative_to(self.models).as_posix()
        return self.run("LoadCheckpointFP8", ckpt_name=name, **inputs).outputs[0]

    def _add_folder(self, kind, path):
        if path not in self.paths.setdefault(kind, []):
            self.paths[kind].append(path)

    def _search(self, folder, excluded):
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return [os.path.relpath(path, folder) for path in files], {}

    def _check_cancelled(self):
        if self.cancelled:
            raise KeyboardInterrupt
