"""Options that are declared once, and serve as Python keywords, CLI flags and node inputs."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from .errors import WeightpressError, check_choice

F = TypeVar("F", bound=Callable[..., Any])
_KEY = "weightpress"


class Kind(Enum):
    """The type of an option's value. It decides which kind of flag or widget the option gets."""

    CHOICE = auto()
    SWITCH = auto()
    TEXT = auto()
    PATTERNS = auto()
    SIZE = auto()
    NUMBER = auto()
    SHARE = auto()
    FILE = auto()
    FOLDER = auto()


class Option(NamedTuple):
    """The description of one option, from which its flag and its node input are built."""

    kind: Kind
    help: str
    """The text of both the command line's help and the node's tooltip."""
    choices: Collection[str] = ()
    unset: str = "none"
    """The label that stands for None in a node's list of choices."""
    exclusive_group: str | None = None
    """At most one option of a group may be given."""
    default: Any = None


def option(default: Any, kind: Kind, help: str, **details: Any) -> Any:
    """Declare a field of an ``Options`` class. Fields declared without this are for Python only."""
    return field(default=default, metadata={_KEY: Option(kind, help, default=default, **details)})


def same_as(other: type[Options], name: str) -> Any:
    """Declare a field as a copy of the option ``name`` of another ``Options`` class."""
    declared = other.declared()[name]
    return field(default=declared.default, metadata={_KEY: declared})


@dataclass(frozen=True)
class Options:
    """The base class for a step's options. It checks choices and exclusive groups on creation."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {item.name: item.metadata[_KEY] for item in fields(cls) if _KEY in item.metadata}

    def __post_init__(self) -> None:
        groups: dict[str, list[str]] = defaultdict(list)
        for name, declared in self.declared().items():
            value = getattr(self, name)
            if declared.kind is Kind.CHOICE and (value or declared.default):
                check_choice(name.replace("_", " "), value, declared.choices)
            if declared.exclusive_group and value is not None:
                groups[declared.exclusive_group].append(name)
        for group, names in groups.items():
            if len(names) > 1:
                raise WeightpressError(f"Only one of {' and '.join(names)} can choose the {group}.")


def keywords_from(options: type[Options]) -> Callable[[F], F]:
    """Show the fields of ``options`` in a function's signature, in place of its ``**keywords``."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *explicit, _keywords = signature.parameters.values()
        named = {parameter.name for parameter in explicit}
        added = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(options).parameters.values()
            if parameter.name not in named
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*explicit, *added])
        return function

    return decorate
