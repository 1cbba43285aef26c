"""The three questions that the probe answers."""

from __future__ import annotations

import logging
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import comfy.ops
import comfyui_version
import torch

from .examining import examine
from .messages import Abilities, Header, Outcome
from .routes import COMPANION, NODES, TEXT_ENCODER_NODES
from .stand_ins import EncoderChosen, Loaders, State
from .weightless import Weightless

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
_RECOGNISED = 0.3
"""A loader that uses less than this share of a file's values has taken it for something else."""
_MOST_UNUSED, _MOST_MISSING = 0.02, 0.15
"""Within these shares, a loader is the right one. Good files may lack a vision tower."""


class _Fit(NamedTuple):
    """How well a loader took a file. Greater is better."""

    faultless: bool
    """The loader recognised the file and raised no error."""
    score: float
    unused: float
    missing: float
    """Both of these are shares of the number of values in the file."""


class Probe:
    def __init__(self) -> None:
        self._loaders = Loaders()

    def abilities(self) -> Abilities:
        formats = list(comfy.ops.QUANT_ALGOS)
        banks = False
        # A release that cannot load such a bank at all raises an error here.
        with _undisturbed(), suppress(Exception):
            banks = _keeps_rotation_in_banks()
        return Abilities(
            release=comfyui_version.__version__, formats=formats, row_scaled_banks=banks
        )

    def identify(self, header: Header, folder: str | None) -> Outcome | None:
        """The outcome of the loader that fits an unquantized header best, or None if none does.

        The loaders of the model ``folder`` that the file lies in are tried first.
        """
        outcomes = []
        for node in sorted(NODES, key=lambda node: NODES[node].folder != folder):
            for route in self._routes(node, header):
                outcome = self.load(header, route)
                fit = _fit(outcome, header)
                if 1 - fit.unused >= _RECOGNISED or outcome["probe_failed"]:
                    outcomes.append(outcome)
                # The diffusion model's loader ends the search only if it leaves nothing unused.
                # Even a small rest may be a bundled VAE, which the checkpoint's loader would use.
                most_unused = 0 if node == "UNETLoader" else _MOST_UNUSED
                if fit.faultless and fit.unused <= most_unused and fit.missing <= _MOST_MISSING:
                    return max(outcomes, key=lambda outcome: _fit(outcome, header))
        return max(outcomes, key=lambda outcome: _fit(outcome, header), default=None)

    def load(self, header: Header, route: str) -> Outcome:
        node, *inputs = route.split(":")
        module, mode = self._loaders[NODES[node].module], Weightless()
        outcome = Outcome(
            route=route, model="", config="", error=None, probe_failed=False, roles={}, scaled={},
            unused=[], missing={}, misshapen={}, widths_read=[],
        )  # fmt: skip
        with _undisturbed(), self._serving(header, mode) as models:
            try:
                with mode:
                    result = NODES[node].call(module, *inputs)
                if not models:
                    models += _models_of(result)
            except Exception as error:
                outcome["error"] = str(error) or type(error).__name__
                outcome["probe_failed"] = mode.has_built and not _is_about_the_file(error)
            examine(outcome, header, models, mode)
            if node in TEXT_ENCODER_NODES:
                outcome["model"] = _encoder_name(module, header) or _class_name(models)
            else:
                outcome["model"], outcome["config"] = _class_name(models), _config(models)
        return outcome

    @contextmanager
    def _serving(self, header: Header, mode: Weightless) -> Iterator[list[torch.nn.Module]]:
        """Let the loaders read the header, and give the list of the models that they build."""
        tensors = _tensors(header)
        for name, tensor in tensors.items():
            mode.follow(name, tensor)
        companion = _companion(header)

        def read(path: str) -> tuple[State, dict[str, str]]:
            if path == COMPANION:
                return _tensors(companion), {}
            return dict(tensors), dict(header["metadata"])

        self._loaders.read = read
        try:
            yield self._loaders.models
        finally:
            self._loaders.models.clear()
            del self._loaders.read

    def _routes(self, node: str, header: Header) -> list[str]:
        try:
            module = self._loaders[NODES[node].module]
        except ImportError:
            if node == "UNETLoader":
                raise
            return []  # This release lacks the loader.
        if node not in TEXT_ENCODER_NODES:
            return [node]
        # Many values of ``type`` lead to one class, which need be tried only once.
        kinds = [kind.name.lower() for kind in module.CLIPType]
        classes = self._encoder_classes(node, kinds, header)
        if not _encoder_name(module, header):
            nothing = Header(tensors={}, declarations={}, metadata={})
            for default in self._encoder_classes(node, kinds, nothing):
                classes.pop(default, None)
        return [f"{node}:{kind}" for kind in classes.values()]

    def _encoder_classes(self, node: str, kinds: list[str], header: Header) -> dict[str, str]:
        """Each class that the loader would build for this header, and a ``type`` that gives it."""
        classes: dict[str, str] = {}
        tensors = _tensors(header)
        self._loaders.read = lambda path: (dict(tensors), {})
        self._loaders.stop_at_encoder = True
        try:
            for kind in kinds:
                try:
                    with _undisturbed():
                        NODES[node].call(self._loaders[NODES[node].module], kind)
                except EncoderChosen as chosen:
                    classes.setdefault(str(chosen), kind)
                except Exception:
                    continue  # The loader does not take this file with this type.
        finally:
            self._loaders.stop_at_encoder = False
        return classes


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep the loaders' messages out of the log, and run them in inference mode as a node does."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logging.getLogger().addFilter(from_another_thread)
    try:
        with torch.inference_mode():
            yield
    finally:
        logging.getLogger().removeFilter(from_another_thread)


def _tensors(header: Header) -> State:
    tensors = {
        name: torch.empty(shape, dtype=getattr(torch, _DTYPES.get(dtype, "uint8")), device="meta")
        for name, (dtype, shape) in header["tensors"].items()
    }
    return tensors | {name: _as_bytes(text) for name, text in header["declarations"].items()}


def _as_bytes(text: str) -> torch.Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def _companion(header: Header) -> Header:
    """The same model with no declarations, which the loader takes for an unquantized one."""
    tensors = {k: v for k, v in header["tensors"].items() if k not in header["declarations"]}
    return Header(tensors=tensors, declarations={}, metadata={})


def _fit(outcome: Outcome, header: Header) -> _Fit:
    sizes = {name: math.prod(shape) for name, (_, shape) in header["tensors"].items()}
    total = max(sum(sizes.values()), 1)
    used = sum(sizes.values()) - sum(sizes[name] for name in outcome["unused"])
    unused = (total - used) / total  # So no loader has recognised a file that has no values.
    missing = sum(map(math.prod, outcome["missing"].values())) / total
    faultless = not (outcome["error"] or outcome["misshapen"]) and 1 - unused >= _RECOGNISED
    return _Fit(faultless, (1 - unused) / (1 + missing), unused, missing)


def _is_about_the_file(error: Exception) -> bool:
    """Whether a loader refused the file, and did not merely stumble over a meta tensor."""
    # A loader for several encoders builds only those that it detects, and then calls on a None.
    if isinstance(error, AttributeError) and error.obj is None and error.name == "load_sd":
        return True
    is_refusal = isinstance(error, (RuntimeError, ValueError, KeyError))
    return is_refusal and not re.search(r"\bmeta\b", str(error), re.IGNORECASE)


def _models_of(result: object) -> list[torch.nn.Module]:
    """The models of a loader that makes no ModelPatcher."""
    if isinstance(result, torch.nn.Module):
        return [result]
    attributes = getattr(result, "__dict__", {}).values()
    return [value for value in attributes if isinstance(value, torch.nn.Module)]


def _class_name(models: list[torch.nn.Module]) -> str:
    if not models:
        return ""
    config = getattr(models[0], "model_config", None)
    return type(config if hasattr(config, "unet_config") else models[0]).__name__


def _config(models: list[torch.nn.Module]) -> str:
    config = getattr(getattr(models[0], "model_config", None), "unet_config", {}) if models else {}
    return repr({key: value for key, value in config.items() if key != "dtype"})


def _encoder_name(sd: Any, header: Header) -> str | None:
    kind = sd.detect_te_model(_tensors(header))
    return kind.name if kind else None


def _keeps_rotation_in_banks() -> bool:
    """ComfyUI 0.33 loads a bank of rotated INT8 without a word, and then forgets the rotation."""
    bank = comfy.ops.mixed_precision_ops({}, torch.float32).MoEExperts(2, 256, 4, bias=False)
    state = {
        "weight": torch.zeros(2, 4, 256, dtype=torch.int8),
        "weight_scale": torch.ones(2, 4, 1),
        "comfy_quant": _as_bytes('{"format": "int8_tensorwise", "convrot": true}'),
    }
    bank.load_state_dict(state, strict=False)
    return bool(bank.expert_weight(1).params.convrot)
