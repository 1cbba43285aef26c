"""Private copies of ComfyUI's loader modules, which cannot reach the disk or the GPU.

A copy is the module's source, executed once more. It shares the model classes and detectors with
the server, but it sees stand-ins for the file reader, the memory manager and the tokenizers. The
modules that the server uses stay as they are.
"""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import comfy
import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch

State = dict[str, torch.Tensor]


class _Overriding:
    """Stands for a module, with some of its names replaced."""

    def __init__(self, module: object, **replaced: object) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _NoTokenizer:
    """A real one would take seconds and hundreds of MB."""

    def __init__(self, *args: object, **options: object) -> None:
        pass


class EncoderChosen(Exception):
    """Stops the text encoder's loader once it has chosen a class."""


class Loaders:
    def __init__(self) -> None:
        self.read: Callable[[str], tuple[State, dict[str, str]]]
        """Gives the tensors and the metadata that a path stands for."""
        self.models: list[torch.nn.Module] = []
        """Every model that the loaders have built."""
        self.stop_at_encoder = False
        self._copies: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        """The private copy of the module of this name."""
        if name not in self._copies:
            spec = importlib.util.find_spec(name)
            if spec is None or spec.loader is None:
                raise ModuleNotFoundError(name)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            names = vars(module)
            names.update({key: new for key, new in self._stand_ins().items() if key in names})
            if name == "comfy.sd":
                names["CLIP"] = self._without_tokenizer(module.CLIP)
            self._copies[name] = module
        return self._copies[name]

    def _stand_ins(self) -> dict[str, object]:
        real = comfy.model_management
        devices = [name for name in vars(real) if _chooses_device(name)]
        management = _Overriding(
            real,
            **dict.fromkeys(devices, lambda *args, **options: torch.device("cpu")),
            load_models_gpu=lambda *args, **options: None,
        )
        patcher = self._recording_patcher()
        patchers = _Overriding(comfy.model_patcher, ModelPatcher=patcher, CoreModelPatcher=patcher)
        utils = _Overriding(comfy.utils, load_torch_file=self._load_torch_file)
        return {
            "comfy": _Overriding(
                comfy, model_management=management, model_patcher=patchers, utils=utils
            ),
            "model_management": management,
            "load_torch_file": self._load_torch_file,
            "folder_paths": _Overriding(None, get_full_path_or_raise=lambda folder, name: name),
        }

    def _load_torch_file(self, path: str, *args: object, **options: object) -> object:
        tensors, metadata = self.read(path)
        return (tensors, metadata) if options.get("return_metadata") else tensors

    def _recording_patcher(self) -> type:
        models = self.models

        class Patcher(comfy.model_patcher.ModelPatcher):  # type: ignore[misc]
            def __init__(self, model: torch.nn.Module, *args: object, **options: object) -> None:
                models.append(model)
                super().__init__(model, *args, **options)

        return Patcher

    def _without_tokenizer(self, clip: Any) -> Callable[..., object]:
        def build(target: Any, *args: object, **options: object) -> object:
            if self.stop_at_encoder:
                raise EncoderChosen(f"{target.clip.__module__}.{target.clip.__qualname__}")
            target = copy.copy(target)
            target.tokenizer = _NoTokenizer
            return clip(target, *args, **options)

        return build


def _chooses_device(name: str) -> bool:
    """Such as ``get_torch_device``, ``vae_device`` and ``unet_offload_device``."""
    return name.endswith("_device") and not name.startswith(("cast_", "is_", "set_", "reset_"))
