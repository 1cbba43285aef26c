"""The table that maps one architecture's names between diffusers and ComfyUI."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

_BLOCK_NUMBER = re.compile(r"(?:blocks\.|layers\.|norms\.|refiner\.|\.block)(\d+)")
Modules = dict[str, str]


def numbered(module: str) -> tuple[str, str]:
    """The name with ``#`` in place of its block's number, and that number."""
    match = _BLOCK_NUMBER.search(module)
    if match is None:
        return module, ""
    return f"{module[: match.start(1)]}#{module[match.end() :]}", match[1]


def under(comfy: str, diffusers: str, modules: Mapping[str, str]) -> Modules:
    """Put ComfyUI's names inside one parent module, and diffusers' names inside another."""
    return {
        f"{comfy}.{module}": " ".join(f"{diffusers}.{part}" for part in parts.split())
        for module, parts in modules.items()
    }


def within(parent: str, modules: Mapping[str, str]) -> Modules:
    """Put the names inside a parent module that ComfyUI and diffusers both call the same."""
    return under(parent, parent, modules)


def alike(names: str) -> Modules:
    """A table of modules that have the same name in both."""
    return {name: name for name in names.split()}


def two_linears(comfy: str, diffusers: str, layers: str = "in_layer out_layer") -> Modules:
    """An embedder with two linear layers. ``layers`` are ComfyUI's names for them."""
    first, second = layers.split()
    return under(comfy, diffusers, {first: "linear_1", second: "linear_2"})


@dataclass(frozen=True)
class Scheme:
    name: str
    markers: str
    """The tensors that together identify the diffusers form. A ``|`` joins alternatives."""
    modules: Mapping[str, str]
    """Maps each ComfyUI module or bare tensor to the diffusers ones that are stacked to make it.

    Spaces separate the diffusers names, and ``#`` stands for the number of a block.
    """
    assumes: Mapping[str, object] = field(default_factory=dict)
    """The settings in ``config.json`` that ComfyUI cannot change, with the values that it uses."""
    swapped: str = ""
    """The modules of diffusers whose two halves, such as scale and shift, ComfyUI has swapped."""
    scale_norms: str = ""
    """A regular expression for ComfyUI's modules whose weight has the name ``scale``."""
    flattened: str = ""
    """A tensor of ComfyUI that is a vector there and a matrix in diffusers."""
    others_alike: bool = False
    """Whether every name that is not listed is the same in both."""

    def applies(self, names: Collection[str]) -> bool:
        alternatives = (marker.split("|") for marker in self.markers.split())
        return all(any(name in names for name in either) for either in alternatives)

    def in_diffusers(self, module: str) -> list[str]:
        """The modules of diffusers that make up a module of ComfyUI. Empty if it is not listed."""
        template, number = (module, "") if module in self.modules else numbered(module)
        return self.modules.get(template, "").replace("#", number).split()

    def in_comfyui(self, module: str) -> str | None:
        """The module of ComfyUI that a module of diffusers is a part of."""
        template, number = (module, "") if module in self._owners else numbered(module)
        owner = self._owners.get(template)
        return owner and owner.replace("#", number)

    def swaps_halves(self, module: str, modules: Collection[str]) -> bool:
        """Whether the two halves of the rows of this module of diffusers are in the other order.

        ``modules`` holds all the model's modules, under the names of diffusers.
        """
        block, is_text_modulation, _ = module.partition(".norm1_context.linear")
        # The text stream of SD3's last block has no output, so its modulation has no gates.
        if is_text_modulation and self.name == "SD3":
            return f"{block}.attn.to_add_out" not in modules
        return not {module, numbered(module)[0]}.isdisjoint(self.swapped.split())

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {part: comfy for comfy, parts in self.modules.items() for part in parts.split()}
