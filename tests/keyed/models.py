"""Small models on keyed tables, and optimizers with every kind of state."""

import functools

import numpy as np

import tf_sparse_optim as tso
from tests import support
from tests.support import keras
from tf_sparse_optim import optimizers as ours

Keyed = tso.layers.KeyedEmbedding


def adam(**options):
    return ours.SparseAdam(0.05, **options)


STACKS = {
    "adam": adam,
    "lean": lambda: adam(rowwise=True, bias_correction="per_row", skip_nonfinite=True),
    "exact": lambda: adam(exact=True),
    "exact_decay": lambda: ours.SparseAdamW(0.05, weight_decay=0.3, exact=True),
    "exact_accumulation": lambda: ours.SparseSGD(
        0.05, 0.9, exact=True, gradient_accumulation_steps=2
    ),
    "ema": lambda: adam(use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3),
    "accumulation": lambda: adam(gradient_accumulation_steps=2, clipnorm=0.3),
    "average_of_lookahead": lambda: ours.MovingAverage(ours.Lookahead(adam(), 3), 0.5),
    "swa_of_clipping": lambda: ours.SWA(
        ours.VariableClipping(ours.SparseAdagrad(0.5), 0.2, {"embeddings": [1]}), 1, 2
    ),
    "loss_scaling": lambda: keras.mixed_precision.LossScaleOptimizer(adam()),
    "sliced": lambda: tso.puma.SlicedTraining(
        adam(), 16, crs_every=3, weight_range=4.0, rounding="nearest", seed=1
    ),
}
RULES = {
    f"{name}_{at}": functools.partial(support.create, name, config)
    for at, (name, config) in enumerate(support.VARIANTS)
}


def model_on(table, optimizer=None, dropout=0.0, **options):
    keys = keras.Input([2], dtype="int64")
    rows = keras.layers.Flatten()(table(keys))
    rows = keras.layers.Dropout(dropout, seed=1)(rows) if dropout else rows
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.3), name="out")
    model = keras.Model(keys, head(rows))
    if optimizer is not None:
        model.compile(optimizer, "mse", **options)
    return model


def drifting(step, size=6):
    """A batch of keys, of which every fourth step brings all new ones."""
    rng = np.random.default_rng(step)
    keys = (rng.integers(0, 8, (size, 2)) + 8 * (step // 4) - 3) << 40
    return keys, rng.normal(size=(size, 1)).astype("f")


def train(model, steps, batch=drifting):
    return [model.train_on_batch(*batch(step)) for step in steps]


def contents(layer):
    keys, rows = layer.items()
    return dict(zip(keys.numpy().tolist(), rows.numpy()))
