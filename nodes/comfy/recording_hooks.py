"""Making a model or a clip record its layers' inputs whenever it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ...core.base.errors import WeightpressError
from ..base import graph_errors
from .compiler import without_memory_compiler
from .fused_layers import observed, training_mode

if TYPE_CHECKING:
    from ...core.calibration.prompts import Call
    from ...core.calibration.recorder import Recorder

SAMPLER_WRAPPER = "sampler_sample"
_KEY = "weightpress_calibrate"


class Recording:
    def __init__(self, module: Any, **options: Any) -> None:
        from ...core.calibration.recorder import Recorder

        self.recorder: Recorder = Recorder(module, around_probe=_differentiable, **options)

    @contextmanager
    def one_run(self) -> Iterator[None]:
        with graph_errors(), without_memory_compiler(), self.recorder.recording(), observed():
            yield


def recording_model(model: Any, make: Callable[[Any], Recording]) -> Any:
    """A clone that records. ``make`` is given the torch module."""
    model = model.clone()
    model.remove_wrappers_with_key(SAMPLER_WRAPPER, _KEY)
    model.add_wrapper_with_key(SAMPLER_WRAPPER, _KEY, _Sampling(make(model.model.diffusion_model)))
    return model


def recording_clip(clip: Any, make: Callable[[Any], Recording]) -> Any:
    clip = clip.clone()
    inner = getattr(clip.cond_stage_model, "_inner", clip.cond_stage_model)
    clip.cond_stage_model = _Encoding(inner, make(_largest_encoder(clip)))
    return clip


def is_clip(given: Any) -> bool:
    return hasattr(given, "cond_stage_model")


def recording_of(given: Any) -> Recording | None:
    """What a model or a clip records into, if it does."""
    hooks = (
        [given.cond_stage_model] if is_clip(given) else given.get_wrappers(SAMPLER_WRAPPER, _KEY)
    )
    return hooks[0].recording if hooks and isinstance(hooks[0], _Sampling | _Encoding) else None


class _Sampling:
    """A sampler wrapper that records the run.

    Clones of a model share their modules, so the hooks must exist only while this clone is sampled.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def __call__(self, executor: Any, *arguments: Any, **options: Any) -> Any:
        with self.recording.one_run():
            return executor(*arguments, **options)


class _Encoding:
    """A proxy for a CLIP's ``cond_stage_model`` that records each encoding. Clones inherit it."""

    def __init__(self, inner: Any, recording: Recording) -> None:
        self.__dict__.update(_inner=inner, recording=recording)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def encode_token_weights(self, tokens: Any) -> Any:
        with self.recording.one_run():
            return self._inner.encode_token_weights(tokens)


@contextmanager
def _differentiable(call: Call) -> Iterator[Call]:
    """Prepare ComfyUI for repeating a call to the model with gradients.

    Its kernels have gradients only in training mode. The model's wrappers are removed from the
    call, so that those that cache results do not see it.
    """
    import comfy.model_management as management

    management.throw_exception_if_processing_interrupted()
    arguments, options = call
    if "transformer_options" in options:
        plain = {"wrappers": {}, "prefetch_dynamic_vbars": False}
        options = options | {"transformer_options": options["transformer_options"] | plain}
    with training_mode():
        yield arguments, options


def _largest_encoder(clip: Any) -> Any:
    parts = clip.cond_stage_model.named_modules()
    encoders = [part for name, part in parts if name.endswith(".transformer")]
    if not encoders:
        raise WeightpressError("This clip has no transformer to calibrate.")
    return max(encoders, key=lambda part: sum(weight.numel() for weight in part.parameters()))
