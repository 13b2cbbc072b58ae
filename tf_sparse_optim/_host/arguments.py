"""Checks of constructor arguments. Each returns a plain Python value, fit for a config."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    hint: str = "",
) -> float:
    """A finite real number within the given limits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, got {value!r}. {hint}".strip())
    result = float(value)
    for holds, requirement in (
        (math.isfinite(result), "finite"),
        (at_least is None or result >= at_least, f"at least {at_least}"),
        (above is None or result > above, f"above {above}"),
        (at_most is None or result <= at_most, f"at most {at_most}"),
        (below is None or result < below, f"below {below}"),
    ):
        if not holds:
            raise ValueError(f"`{name}` must be {requirement}, got {value}. {hint}".strip())
    return result


def integer(
    name: str,
    value: Any,
    *,
    at_least: int | None = None,
    at_most: int | None = None,
    hint: str = "",
) -> int:
    """A whole number within the given limits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, got {value!r}. {hint}".strip())
    number(name, value, at_least=at_least, at_most=at_most, hint=hint)
    return int(value)


def flag(name: str, value: Any) -> bool:
    """True or False, and nothing that merely has a truth value."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: T, allowed: Collection[T]) -> T:
    """One of a few values."""
    if value not in tuple(allowed):
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, allowed))}, got {value!r}.")
    return value


def optional(check: Callable[..., T], name: str, value: object, **limits: Any) -> T | None:
    """None, which means off, or what `check` accepts."""
    return None if value is None else check(name, value, **limits)


def patterns(name: str, values: Iterable[str]) -> None:
    """Regular expressions."""
    for pattern in values:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"`{name}` has a bad pattern, {pattern!r}: {error}.") from None
