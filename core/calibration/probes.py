"""Measuring each layer's effect on a model's output, by backpropagating a random probe vector.

Models written for inference overwrite their activations, and their weights are inference tensors.
Autograd allows neither, so it is given copies. Each block is recomputed in the backward pass, as in
gradient checkpointing, so that only one block's activations are held at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .sums import some_rows


def copied(tree: Any) -> Any:
    """A copy of a nested structure, with every tensor in it cloned."""
    return pytree.tree_map_only(Tensor, Tensor.clone, tree)


def effects_of(
    model: Module, layers: Mapping[str, Module], call: tuple[Any, Any], seed: int
) -> dict[str, Tensor]:
    """Repeat a call of the model with gradients, and return each layer's effect on the output.

    For each row of a layer, this is the sum over tokens of the squared output gradient times the
    input's squared norm, divided by the squared norm of the model's output.
    """
    effects: dict[str, Tensor] = {}
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        # The weights need no gradients. Adding this zero to each layer's output starts the graph.
        anchor = torch.zeros((), requires_grad=True)
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(_tap, effects, name, anchor)))
        for block in _blocks(model):
            stack.enter_context(_recomputed(block, anchor))
        with _copying():
            arguments, options = copied(call)
            outputs = pytree.tree_leaves(model(*arguments, **options))
            outputs = [out for out in outputs if _requires_grad(out)]
        # Skip pooled outputs: they add little, and their projection may be uninitialised.
        outputs = [out for out in outputs if out.ndim > 2] or outputs
        random = torch.Generator().manual_seed(seed)
        noises = [torch.randn(out.shape, generator=random).to(out) for out in outputs]
        torch.autograd.grad(outputs, anchor, noises, allow_unused=True)
    energy = sum(float(out.detach().float().square().sum()) for out in outputs)
    if not effects or not all(effect.isfinite().all() for effect in effects.values()):
        raise ArithmeticError("the gradients are not finite")
    return {name: (effect / energy).float() for name, effect in effects.items()}


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _tap(
    effects: dict[str, Tensor],
    name: str,
    anchor: Tensor,
    layer: Module,
    inputs: Any,
    output: Tensor,
) -> Tensor:
    """A forward hook that adds the layer's effect to ``effects`` when its gradient arrives."""
    if not torch.is_grad_enabled() or not inputs or not output.numel():
        return output
    energies = some_rows(inputs[0]).square().sum(1)
    share = output.numel() / output.shape[-1] / len(energies)

    def record(gradient: Tensor) -> None:
        effect = (energies @ some_rows(gradient).square()).cpu().double() * share
        effects[name] = effects[name] + effect if name in effects else effect

    tapped = output + anchor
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
    """Clones the inference tensors in any operation that has to record gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        if any(map(_requires_grad, pytree.tree_leaves(call))):
            call = pytree.tree_map_only(
                Tensor, lambda t: t.clone() if t.is_inference() else t, call
            )
        return func(*call[0], **call[1])


@contextmanager
def _copying() -> Iterator[None]:
    """Make autograd save copies of activations, so that the model may overwrite the originals."""

    def pack(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if tensor.grad_fn else tensor.detach()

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
