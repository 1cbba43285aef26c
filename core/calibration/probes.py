"""Each layer's effect on a model's output, from the gradient of a random probe of that output.

Models written for inference overwrite their activations, and their weights are inference tensors.
Autograd allows neither, so it is given copies. Blocks are run again on the way back, one at a
time, so that only one block's activations are ever held.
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
    return pytree.tree_map_only(Tensor, Tensor.clone, tree)


def effects_of(
    model: Module, layers: Mapping[str, Module], call: tuple[Any, Any], seed: int
) -> dict[str, Tensor]:
    """For each layer and row, the sum over tokens of gradient^2 times the input's |x|^2."""
    found: dict[str, Tensor] = {}
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        anchor = torch.zeros((), requires_grad=True)
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(_tap, found, name, anchor)))
        for block in _blocks(model):
            stack.enter_context(_recomputed(block, anchor))
        with _copying():
            arguments, options = copied(call)
            outputs = [
                out for out in pytree.tree_leaves(model(*arguments, **options)) if _live(out)
            ]
        # A pooled vector adds little, and its projection may be one that the file never filled.
        outputs = [out for out in outputs if out.ndim > 2] or outputs
        random = torch.Generator().manual_seed(seed)
        noises = [torch.randn(out.shape, generator=random).to(out) for out in outputs]
        torch.autograd.grad(outputs, anchor, noises, allow_unused=True)
    energy = sum(float(out.detach().float().square().sum()) for out in outputs)
    if not found or not all(effect.isfinite().all() for effect in found.values()):
        raise ArithmeticError("the gradients are not finite")
    return {name: (effect / energy).float() for name, effect in found.items()}


def _live(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _tap(
    found: dict[str, Tensor], name: str, anchor: Tensor, layer: Module, inputs: Any, output: Tensor
) -> Tensor:
    if not torch.is_grad_enabled() or not inputs or not output.numel():
        return output
    energies = some_rows(inputs[0]).square().sum(1)
    share = output.numel() / output.shape[-1] / len(energies)

    def record(gradient: Tensor) -> None:
        effect = (energies @ some_rows(gradient).square()).cpu().double() * share
        found[name] = found[name] + effect if name in found else effect

    tapped = output + anchor
    tapped.register_hook(record)
    return tapped


def _blocks(module: Module) -> Iterator[Module]:
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from _blocks(child)


class _NormalTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        if any(map(_live, pytree.tree_leaves(call))):
            call = pytree.tree_map_only(
                Tensor, lambda t: t.clone() if t.is_inference() else t, call
            )
        return func(*call[0], **call[1])


@contextmanager
def _copying() -> Iterator[None]:
    def pack(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if tensor.grad_fn else tensor.detach()

    with _NormalTensors(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield


@contextmanager
def _recomputed(block: Module, anchor: Tensor) -> Iterator[None]:
    own, forward = block.__dict__.get("forward"), block.forward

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
        block.__dict__.update({"forward": own} if own else {})


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[..., Any], anchor: Tensor, *inputs: Any) -> Any:
        context.run, context.anchor = run, anchor
        # What has a gradient differs from block to block, and waits in main memory.
        context.inputs = [
            (x.detach().to("cpu", copy=True), x.device) if _live(x) else (x, None) for x in inputs
        ]
        context.set_materialize_grads(False)
        return tuple(run(*inputs))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        inputs = [x.to(device).requires_grad_() if device else x for x, device in context.inputs]
        with torch.enable_grad(), _copying():
            outputs = context.run(*inputs)
        pairs = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
        pairs, wanted = [pair for pair in pairs if _live(pair[0])], list(filter(_live, inputs))
        if not pairs:
            return (None,) * (2 + len(inputs))
        ends, given = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(ends, [context.anchor, *wanted], given, allow_unused=True))
        return None, next(found), *(next(found) if _live(x) else None for x in inputs)
