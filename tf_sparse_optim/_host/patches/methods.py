"""Replaces an attribute of one object for a while."""

import contextlib
from collections.abc import Iterator

_ABSENT = object()
_stacks: dict[tuple[int, str], list[object]] = {}


@contextlib.contextmanager
def patched(target: object, name: str, value: object) -> Iterator[None]:
    """Replicas' threads may enter and leave in any order."""
    stack = _stacks.setdefault((id(target), name), [vars(target).get(name, _ABSENT)])
    stack.append(value)
    vars(target)[name] = value
    try:
        yield
    finally:
        stack.pop()
        vars(target)[name] = stack[-1]
        if len(stack) == 1 and _stacks.pop((id(target), name))[0] is _ABSENT:
            del vars(target)[name]


def without_broadcast(extended: object) -> contextlib.AbstractContextManager[None]:
    """Private: the chief sends initial values to all workers, and fails on int8 and bfloat16."""
    name = "_get_variable_creator_initial_value"
    return patched(extended, name, getattr(super(type(extended), extended), name))
