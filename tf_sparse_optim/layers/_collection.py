"""All of a model's features, looked up in one op and updated in one."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.keras.shapes import output_spec
from tf_sparse_optim._host.keras.tree import show_to_checkpoints
from tf_sparse_optim._host.keras_api import keras, register, require_working_keras
from tf_sparse_optim.layers._embedding import Embedding
from tf_sparse_optim.layers._features import (
    Feature,
    config_of,
    hold_table,
    look_up_features,
    table_from,
)
from tf_sparse_optim.layers._inputs import is_uneven
from tf_sparse_optim.layers._keyed import KeyedEmbedding


@register
class EmbeddingCollection(keras.layers.Layer):
    """Looks up and pools all of a model's features in one op.

    `layer(ids, weights=None)` takes dicts by feature name. `ids` may hold other inputs too, and
    `weights` may leave any out. Id 0 of a table with `mask_zero` is padding, as is a keyed table's
    `mask_value`: it gives zeros, counts in no sum, and is not trained. A feature that is not pooled
    gets a mask for it.

    Args:
        features: Maps each name to a `Feature`, or to a table. Tables may differ in width.
        concatenate: Returns one `[batch, total width]` tensor, in the order of `features`, in place
            of a dict. Ids that are not pooled must then be `[batch]` or `[batch, 1]`.
        **kwargs: Those of every layer.

    >>> items = tso.layers.Embedding(100, 4)
    >>> features = {"item": items, "history": tso.layers.Feature(items, "mean")}
    >>> layer = tso.layers.EmbeddingCollection(features, concatenate=True)
    >>> ids = {"item": tf.constant([7, 9]), "history": tf.ragged.constant([[1, 2, 3], []], "int32")}
    >>> tuple(layer(ids).shape)
    (2, 8)
    """

    def __init__(
        self, features: Mapping[str, Any], concatenate: bool = False, **kwargs: Any
    ) -> None:
        require_working_keras(self)
        if (
            not isinstance(features, Mapping)
            or not features
            or not all(isinstance(n, str) for n in features)
        ):
            raise TypeError(f"`features` must map names to tables or Features, got {features!r}.")
        super().__init__(**{"autocast": False, **kwargs})
        given = {n: f if isinstance(f, Feature) else Feature(f) for n, f in features.items()}
        for name, feature in given.items():
            hold_table(f"features[{name!r}]", feature.table)
        self.concatenate = flag("concatenate", concatenate)
        self._tables = list({id(f.table): f.table for f in given.values()}.values())
        self.__dict__["_features"] = given  # Around Keras's tracking, which would sort it.
        show_to_checkpoints(self, {f"table of {name}": it.table for name, it in given.items()})

    @classmethod
    def from_keras_rs(cls, feature_configs: Any, **kwargs: Any) -> "EmbeddingCollection":
        """The collection that keras-rs's `FeatureConfig`s describe, given in a dict or a list.

        The model's optimizer trains them, not a table's own, as in keras-rs off a TPU.
        """
        is_named = isinstance(feature_configs, Mapping) and not any(
            map(tf.nest.is_nested, feature_configs.values())
        )
        configs = (
            feature_configs if is_named else {c.name: c for c in tf.nest.flatten(feature_configs)}
        )
        tables = {
            id(t): Embedding(t.vocabulary_size, t.embedding_dim, t.initializer, name=t.name)
            for t in (config.table for config in configs.values())
        }
        features = {
            name: Feature(tables[id(c.table)], c.table.combiner)
            if len(c.input_shape) > 1
            else Feature(tables[id(c.table)], weighted=c.table.combiner == "sum")
            for name, c in configs.items()
        }
        return cls(features, **kwargs)

    @property
    def features(self) -> dict[str, Feature]:
        """Each feature by its name, in the order in which they were given."""
        return dict(self._features)

    def build(self, input_shape: Any = None) -> None:
        for table in self._tables:
            table._build_inside()
        self.built = True

    def _check_names(self, ids: Any, weights: Any) -> None:
        for kind, given in (("ids", ids), ("weights", {} if weights is None else weights)):
            if not isinstance(given, Mapping):
                raise TypeError(
                    f"`{kind}` must be a dict by feature name, got {type(given).__name__}."
                )
        if unknown := [name for name in weights or () if name not in self._features]:
            raise ValueError(
                f"`weights` has the unknown features {unknown}. "
                f"'{self.name}' takes {list(self._features)}."
            )
        if missing := [name for name in self._features if name not in ids]:
            raise ValueError(f"`ids` lacks the features {missing}. It has {list(ids)}.")
        for name, feature in self._features.items() if self.concatenate else ():
            shape = tuple(ids[name].shape)
            if not (len(shape) == 2 if feature._pooling else shape[1:] in ((), (1,), (None,))):
                expected = (
                    "[batch, bag]" if feature._pooling else "[batch] or [batch, 1], or pooled,"
                )
                raise ValueError(
                    f"The ids of `{name}` must be {expected} to be concatenated, got {shape}."
                )

    def call(self, ids: Any, weights: Any = None, training: Any = None) -> Any:
        self._check_names(ids, weights)
        features, weights = self._features, weights or {}
        return look_up_features(self, features, ids, weights, self.concatenate, training)

    def compute_mask(self, ids: Any, mask: Any = None) -> Any:
        if self.concatenate or not isinstance(ids, Mapping):
            return None
        masks = {
            name: None if f._pooling or is_uneven(ids[name]) else f.table.compute_mask(ids[name])
            for name, f in self._features.items()
        }
        return masks if any(mask is not None for mask in masks.values()) else None

    def compute_output_spec(self, ids: Any, weights: Any = None, training: Any = None) -> Any:
        self._check_names(ids, weights)
        for name, feature in self._features.items():
            if isinstance(feature.table, KeyedEmbedding):
                feature.table.compute_output_spec(ids[name])  # It refuses floats.
        if self.concatenate:
            width = sum(feature.table.output_dim for feature in self._features.values())
            return output_spec(
                (ids[next(iter(self._features))].shape[0], width), self.compute_dtype
            )
        specs = {}
        for name, feature in self._features.items():
            shape = ids[name].shape[:-1] if feature._pooling else ids[name].shape
            ragged_rank = 3 if feature._pooling else 2
            specs[name] = output_spec(
                (*shape, feature.table.output_dim), self.compute_dtype, ids[name], ragged_rank
            )
        return specs

    def _config_with(self, convert: Callable[[Any], Any]) -> dict[str, Any]:
        places = {id(table): index for index, table in enumerate(self._tables)}
        return {
            **keras.layers.Layer.get_config(self),
            "tables": [convert(table) for table in self._tables],
            # A list, since a saved dict may come back sorted.
            "features": [
                [name, places[id(f.table)], f.combiner, *([] if f.weighted else [False])]
                for name, f in self._features.items()
            ],
            "concatenate": self.concatenate,
        }

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, with each table once."""
        return self._config_with(config_of)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "EmbeddingCollection":
        """The collection that `get_config` describes."""
        config = dict(config)
        tables = [table_from(table) for table in config.pop("tables")]
        features = {name: Feature(tables[at], *more) for name, at, *more in config.pop("features")}
        return cls(features, **config)
