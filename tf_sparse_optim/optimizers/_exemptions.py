"""The variables that an option leaves out."""

import itertools
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import key_of, whole
from tf_sparse_optim._host.keras_api import Variable, path_of

_PATTERNS, _PATHS = "exclude_from_weight_decay", "undecayed_paths"  # Keys of a config.

Known = Mapping[str, Variable]  # An optimizer's variables, by their keys.


def _path(variable: Variable) -> str:
    return re.sub(r"/part_\d+$", "", path_of(variable))


def _best_matches(path: str, known: Known) -> list[str]:
    """The keys of the whole variables whose paths end most like this one.

    A model that is loaded may put its own name before a path, or leave it out.
    """
    names = path.split("/")[::-1]

    def in_common(other: str) -> int:
        return sum(itertools.accumulate(map(operator.eq, names, other.split("/")[::-1]), min))

    shared = {key_of(whole(v)): in_common(_path(v)) for v in known.values()}
    most = max([min(len(names), 2), *shared.values()])
    return [key for key, count in shared.items() if count == most]


class Exemptions:
    """Variables, given as such or by patterns that are found in their names.

    A variable is saved as its path, and its place among those with the same one.
    """

    def __init__(self, variables: Sequence[Variable] = (), patterns: Sequence[str] = ()) -> None:
        self._paths = {key_of(variable): _path(variable) for variable in variables}
        self._patterns = [re.compile(pattern) for pattern in tf.nest.flatten(patterns)]
        self._loaded: list[list[Any]] = []
        self._found: tuple[int, set[str]] = 0, set()

    def has(self, variable: Variable, known: Known | None = None) -> bool:
        if known and self._found[0] != len(known):
            found = (_best_matches(path, known)[place : place + 1] for path, place in self._loaded)
            self._found = len(known), {key for keys in found for key in keys}
        keys = {key_of(variable), key_of(whole(variable))}
        names = (variable.name, path_of(variable), _path(variable))
        matches = (pattern.search(name) for pattern in self._patterns for name in names)
        return bool(keys & {*self._paths, *self._found[1]}) or any(matches)

    def config(self, known: Known) -> dict[str, Any]:
        paths = list(self._loaded)
        for key, path in self._paths.items():
            twins = _best_matches(path, known)
            paths.append([path, twins.index(key) if key in twins else 0])
        config = {_PATTERNS: [pattern.pattern for pattern in self._patterns], _PATHS: paths}
        return {key: value for key, value in config.items() if value}

    @staticmethod
    def popped_from(config: dict[str, Any]) -> "Exemptions":
        exemptions = Exemptions(patterns=config.pop(_PATTERNS, None) or ())
        exemptions._loaded = [list(each) for each in config.pop(_PATHS, ())]
        return exemptions
