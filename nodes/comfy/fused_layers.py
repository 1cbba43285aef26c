"""Making hooks see the layers that ComfyUI multiplies without calling them.

``comfy.ops.linear_input_act`` folds an activation into a quantized layer's kernel, and so skips the
layer's hooks. In training mode it calls the layer as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def training_mode() -> Iterator[None]:
    """In this mode, ComfyUI uses only kernels that have gradients."""
    import comfy.model_management as management

    before = management.in_training
    management.in_training = True
    try:
        yield
    finally:
        management.in_training = before


def unfused() -> AbstractContextManager[None]:
    """Inside this block, such layers are called. That may change their results slightly."""
    return _wrapped(_call_layer)


def observed() -> AbstractContextManager[None]:
    """Inside this block, such layers are also called, and the model gets their usual results."""
    return _wrapped(_fuse_and_call_layer)


def _call_layer(fused: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with training_mode():
        return fused(*arguments, **options)


def _fuse_and_call_layer(
    fused: Callable[..., Any], layer: Any, *arguments: Any, **options: Any
) -> Any:
    calls = []
    with layer.register_forward_pre_hook(lambda *_: calls.append(True)):
        result = fused(layer, *arguments, **options)
    if not calls:
        _call_layer(fused, layer, *arguments, **options)
    return result


@contextmanager
def _wrapped(wrapper: Callable[..., Any]) -> Iterator[None]:
    import comfy.ops

    fused = comfy.ops.linear_input_act
    comfy.ops.linear_input_act = partial(wrapper, fused)
    try:
        yield
    finally:
        comfy.ops.linear_input_act = fused
