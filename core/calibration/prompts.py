"""Recognizing the prompts that a model is called with, to tell new ones from repeats.

A prompt is kept as the set of its tokens' checksums, so no text or image is stored.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

Call = tuple[Any, Any]
"""The positional and the keyword arguments of one call to a module."""
Prompt = frozenset[int]

_TEXT_KEYWORDS = ("context", "encoder_hidden_states", "input_ids", "inputs_embeds", "embeds")
"""ComfyUI, diffusers and transformers give a model its text under these names."""
_MOST_TOKENS, _COLUMNS = 1024, 32
_ALIKE = 0.9
"""A prompt repeats an earlier one if at least this share of its tokens occur there."""
_COMPARED = 256
"""A prompt is compared token by token with this many of the latest ones."""
_HOLD_OUT_EVERY = 4


def prompts_of(call: Call) -> list[Prompt]:
    """One prompt for each item of the batch: in the call's text, or else in its largest tensor."""
    texts = [call[1].get(keyword) for keyword in _TEXT_KEYWORDS]
    tensors = _tensors(texts) or _tensors(call)
    if not tensors:
        return []
    batch = max(tensors, key=Tensor.numel).detach()
    tokens = batch if batch.is_floating_point() and batch.ndim else batch[..., None]
    tokens = tokens.reshape(len(tokens) if tokens.ndim > 2 else 1, -1, tokens.shape[-1])
    _, length, width = tokens.shape
    sampled = tokens[:, :: -(-length // _MOST_TOKENS), :: -(-width // _COLUMNS)]
    items = sampled.float().cpu().numpy()
    return [frozenset(zlib.crc32(token.tobytes()) for token in item) for item in items]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.numel()]


def digest_of(prompt: Prompt) -> str:
    """A short name for the prompt, by which files record what they were calibrated on."""
    return hashlib.sha256(repr(sorted(prompt)).encode()).hexdigest()[:10]


class PromptLog:
    """The prompts of a recording, and which of them are held out of its statistics.

    Of the runs that bring a new prompt, every fourth is held out, starting with the second. A
    repeated prompt stays on the side that it was first given to.
    """

    def __init__(self) -> None:
        self.distinct_runs = 0
        """The number of runs that brought a new prompt."""
        self._held_out: dict[Prompt, bool] = {}
        self._order: dict[Prompt, int] = {}
        self._run_is_distinct = False

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(map(digest_of, self._held_out))

    def start_run(self) -> None:
        self._run_is_distinct = False

    def holds_out(self, prompts: Iterable[Prompt]) -> bool:
        """Add the prompts of one call, and return whether that call is held out."""
        prompts = list(prompts)
        for prompt in prompts:
            if prompt not in self._held_out:
                self._held_out[prompt] = self._side_for(prompt)
                self._order[prompt] = len(self._order)
        # The newest prompt decides, or one negative prompt would decide for all that it comes with.
        return bool(prompts) and self._held_out[max(prompts, key=self._order.__getitem__)]

    def _side_for(self, prompt: Prompt) -> bool:
        for earlier, _ in zip(reversed(self._held_out), range(_COMPARED), strict=False):
            if len(prompt & earlier) >= _ALIKE * len(prompt):
                return self._held_out[earlier]
        if not self._run_is_distinct:
            self._run_is_distinct = True
            self.distinct_runs += 1
        return self.distinct_runs % _HOLD_OUT_EVERY == 2
