"""Keyword options on their way to the schema, which reads and checks them."""

import difflib
import json
import os
from collections.abc import Mapping
from typing import Literal, TypeAlias

from graft._errors import InputError
from graft._native import own_name_of

PathLike: TypeAlias = str | os.PathLike[str]
Recompute: TypeAlias = Literal["as-forward", "as-converted"]
DroppedPart: TypeAlias = Literal["system", "tools", "text", "reasoning", "calls", "results"]
Keywords: TypeAlias = dict[str, str | list[str]]


def check_names(options: Mapping[str, object], known: type) -> None:
    names = list(known.__annotations__)
    for name in options.keys() - names:
        close = difflib.get_close_matches(own_name_of(name).replace("-", "_") or name, names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(names)}"
        raise TypeError(f"there is no option {name!r}; {hint}")


def anchored(name: PathLike) -> PathLike:
    """A local path that is read later must not follow the working folder, as after `%cd`."""
    return os.path.abspath(name) if os.path.lexists(name) else name


def spell(name: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Mapping):
        value = json.dumps(dict(value))
    # A NumPy scalar counts as a number.
    elif not isinstance(value, str) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} cannot be of the type {type(value).__name__}")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode: {text!a:.100}") from None
    if "\0" in text:
        raise InputError(f"{name} holds a NUL character")
    return text


def as_keywords(options: Mapping[str, object], known: type, **parameters: object) -> Keywords:
    """`options` must be among the keys of the TypedDict `known`. None keeps a default."""
    check_names(options, known)
    return {
        name: [spell(name, item) for item in value]
        if isinstance(value, list | tuple | set | frozenset)
        else spell(name, value)
        for name, value in {**options, **parameters}.items()
        if value is not None
    }
