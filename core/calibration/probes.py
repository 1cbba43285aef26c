"""Measuring each layer's effect on a model's output, by backpropagating a random probe vector.

Models written for inference overwrite their activations, and their weights are inference tensors.
Autograd allows neither, so it is given copies. Each block is recomputed in the backward pass, as in
gradient checkpointing, so that only one block's activations are held at a time.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .sums import some_rows

Side = Literal["rows", "columns"]
Effects = dict[tuple[str, Side], Tensor]
"""By a layer's name, the effect of an error in each row of its weight or column of its input."""

_IN_PLACE = re.compile(r"[a-z].*_|__(setitem|iadd|isub|imul|itruediv)__")
"""The names of the torch functions that overwrite their first argument."""


def copied(tree: Any) -> Any:
    """A copy of a nested structure, with every tensor in it cloned."""
    return pytree.tree_map_only(Tensor, Tensor.clone, tree)


def main_outputs(result: Any) -> list[Tensor]:
    """The floating-point tensors in a model's result.

    Pooled outputs are left out: they add little, and their projection may be uninitialised.
    """
    leaves = pytree.tree_leaves(result)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return [tensor for tensor in tensors if tensor.ndim > 2] or tensors


def effects_of(
    model: Module, layers: Mapping[str, Module], call: tuple[Any, Any], seed: int
) -> Effects:
    """Repeat a call of the model with gradients, and return each layer's effect on the output.

    For each row or column of a layer, this is the sum over tokens of the squared gradient of that
    output or input, times the input's squared norm, divided by that of the model's output.
    """
    effects: Effects = {}
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        # The weights need no gradients. Adding this zero to a layer's tensors starts the graph.
        anchor = torch.zeros((), requires_grad=True)
        for name, layer in layers.items():
            tap = _Tap(effects, name, anchor)
            stack.enter_context(layer.register_forward_pre_hook(tap.on_input))
            stack.enter_context(layer.register_forward_hook(tap.on_output))
        for block in _blocks(model):
            stack.enter_context(_recomputed(block, anchor))
        with _copying():
            arguments, options = copied(call)
            leaves = pytree.tree_leaves(model(*arguments, **options))
            outputs = main_outputs(list(filter(_requires_grad, leaves)))
        random = torch.Generator().manual_seed(seed)
        noises = [torch.randn(out.shape, generator=random).to(out) for out in outputs]
        torch.autograd.grad(outputs, anchor, noises, allow_unused=True)
    energy = sum(float(out.detach().float().square().sum()) for out in outputs)
    if not 0 < energy < math.inf:
        raise ArithmeticError("the model's output is all zeros, or is not finite")
    effects = {key: (effect / energy).float() for key, effect in effects.items()}
    if not effects or not all(effect.isfinite().all() for effect in effects.values()):
        raise ArithmeticError("the gradients are not finite")
    return effects


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Tap(NamedTuple):
    """Hooks that add one layer's effects to ``effects`` when its gradients arrive."""

    effects: Effects
    name: str
    anchor: Tensor

    def on_input(self, layer: Module, inputs: Any) -> Any:
        return (self._tapped(inputs[0], inputs[0], "columns"), *inputs[1:]) if inputs else None

    def on_output(self, layer: Module, inputs: Any, output: Tensor) -> Tensor:
        return self._tapped(output, inputs[0], "rows") if inputs else output

    def _tapped(self, tensor: Tensor, x: Tensor, side: Side) -> Tensor:
        if not torch.is_grad_enabled() or not tensor.numel():
            return tensor
        energies = some_rows(x).square().sum(1)
        share = tensor.numel() / tensor.shape[-1] / len(energies)
        key = self.name, side

        def record(gradient: Tensor) -> None:
            effect = (energies @ some_rows(gradient).square()).cpu().double() * share
            self.effects[key] = effect + self.effects.get(key, 0)

        tapped = tensor + self.anchor
        tapped.register_hook(record)
        return tapped


def _blocks(module: Module) -> Iterator[Module]:
    """The model's repeated blocks: the outermost modules that are items of a ``ModuleList``."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from _blocks(child)


class _NormalTensors(TorchFunctionMode):
    """Clones the inference tensors in any operation that has to record gradients.

    Other operations may still overwrite an inference tensor. ComfyUI does that when it streams an
    offloaded weight into one of its buffers on the GPU.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        if any(map(_requires_grad, pytree.tree_leaves(call))):
            call = pytree.tree_map_only(
                Tensor, lambda t: t.clone() if t.is_inference() else t, call
            )
        elif _IN_PLACE.fullmatch(getattr(func, "__name__", "")) and any(
            map(_is_inference, args[:1])
        ):
            with torch.inference_mode():
                return func(*call[0], **call[1])
        return func(*call[0], **call[1])


def _is_inference(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_inference()


@contextmanager
def _copying() -> Iterator[None]:
    """Make autograd save copies, since activations and offloaded weights may be overwritten."""

    def pack(tensor: Tensor) -> Tensor:
        return tensor.detach().clone()

    with _NormalTensors(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield


@contextmanager
def _recomputed(block: Module, anchor: Tensor) -> Iterator[None]:
    """Make a block keep no activations, and run again in the backward pass instead."""
    instance_forward = block.__dict__.get("forward")
    forward = block.forward

    def wrapper(*arguments: Any, **options: Any) -> Any:
        leaves, layout = pytree.tree_flatten((arguments, options))
        shapes = []

        def run(*inputs: Any) -> list[Any]:
            arguments, options = pytree.tree_unflatten(copied(list(inputs)), layout)
            outputs, shape = pytree.tree_flatten(forward(*arguments, **options))
            shapes.append(shape)
            return outputs

        outputs = _Block.apply(run, anchor, *leaves)  # type: ignore[no-untyped-call]
        return pytree.tree_unflatten(outputs, shapes[0])

    block.__dict__["forward"] = wrapper
    try:
        yield
    finally:
        block.__dict__.pop("forward")
        if instance_forward:
            block.__dict__["forward"] = instance_forward


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[..., Any], anchor: Tensor, *inputs: Any) -> Any:
        context.run, context.anchor = run, anchor
        # Inputs that need gradients differ for each block, so they are moved out of GPU memory.
        context.inputs = [
            (x.detach().to("cpu", copy=True), x.device) if _requires_grad(x) else (x, None)
            for x in inputs
        ]
        context.set_materialize_grads(False)
        return tuple(run(*inputs))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        inputs = [x.to(device).requires_grad_() if device else x for x, device in context.inputs]
        with torch.enable_grad(), _copying():
            outputs = context.run(*inputs)
        pairs = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
        pairs = [(y, g) for y, g in pairs if _requires_grad(y)]
        wanted = [x for x in inputs if _requires_grad(x)]
        if not pairs:
            return (None,) * (2 + len(inputs))
        ends, given = zip(*pairs, strict=True)
        input_gradients = iter(
            torch.autograd.grad(ends, [context.anchor, *wanted], given, allow_unused=True)
        )
        return (
            None,
            next(input_gradients),
            *(next(input_gradients) if _requires_grad(x) else None for x in inputs),
        )
