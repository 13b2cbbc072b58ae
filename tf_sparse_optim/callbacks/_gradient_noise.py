"""Annealed Gaussian noise on gradients."""

import tensorflow as tf

from tf_sparse_optim._host.arguments import number
from tf_sparse_optim.callbacks._gradient_callback import GradientCallback, Occasion
from tf_sparse_optim.optimizers._step.gradient import Gradient


class GradientNoise(GradientCallback):
    """Adds noise of variance `eta / (1 + step)**gamma` (Neelakantan et al., arXiv 1511.06807).

    It works with any compiled optimizer, and `step` is that optimizer's `iterations`. A sparse
    gradient stays sparse: each distinct touched row gets noise once, however many replicas there
    are, after loss scaling is undone and before clipping. Nothing stays behind after the fit.

    Args:
        eta: The variance at the first step.
        gamma: How fast it falls.
        seed: Makes the noise reproducible, also across a resumed run. None draws a seed, except
            under `MultiWorkerMirroredStrategy`, where workers must agree and it means 0.

    >>> noise = tso.callbacks.GradientNoise(seed=1)  # For `model.fit(..., callbacks=[noise])`, or:
    >>> table, optimizer = tf.Variable(tf.zeros([9, 2])), tso.optimizers.SparseAdam()
    >>> [noisy] = noise.apply([tf.IndexedSlices(tf.ones([3, 2]), [4, 4, 7])], [table], optimizer)
    >>> noisy.indices.numpy().tolist()
    [4, 7]
    """

    def __init__(self, eta: float = 0.01, gamma: float = 0.55, seed: int | None = None) -> None:
        super().__init__(seed)
        self.eta = number("eta", eta, at_least=0)
        self.gamma = number("gamma", gamma, at_least=0)

    def _changed(self, gradient: Gradient, occasion: Occasion) -> tf.Tensor:
        values = gradient.values
        variance = self.eta / (1 + tf.cast(occasion.step, tf.float64)) ** self.gamma
        noise = tf.random.stateless_normal(tf.shape(values), occasion.seed, dtype=values.dtype)
        return values + tf.cast(tf.sqrt(variance), values.dtype) * noise
