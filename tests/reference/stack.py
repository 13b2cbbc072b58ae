"""A rule under its options and wrappers, in float64, acting on every row at every step."""

import numpy as np

from tests.reference.optimizers import Oracle


class DenseStack:
    """`wrappers` are (name, arguments), from the inside out.

    An average counts the weights as the whole step leaves them. Only an overwrite comes earlier.
    """

    def __init__(self, name, weights, config, wrappers):
        self.ema = {key: config[key] for key in config if "ema" in key}
        self.oracle = Oracle(name, weights, **{k: config[k] for k in config if k not in self.ema})
        self.wrappers, self.kept, self.snapshots = wrappers, None, [0] * len(wrappers)

    @property
    def weights(self):
        return self.oracle.weights

    def blend(self, index, decay):
        self.kept[index] = [
            decay * a + (1 - decay) * w for a, w in zip(self.kept[index], self.weights)
        ]

    def step(self, gradients):
        if self.kept is None:  # Each wrapper's copy of the weights, and last that of `use_ema`.
            self.kept = [[w.copy() for w in self.weights] for _ in range(len(self.wrappers) + 1)]
        step = self.oracle.steps
        self.oracle.step(gradients)
        decays = {-1: self.ema.get("ema_momentum", 1) * (step > 0)}
        if (step + 1) % self.ema.get("ema_overwrite_frequency", np.inf) == 0:
            self.blend(-1, decays.pop(-1))
            self.oracle.weights = [a.copy() for a in self.kept[-1]]
        for index, (name, given) in enumerate(self.wrappers):
            if name == "VariableClipping":
                norms = np.linalg.norm(self.weights[0], axis=1, keepdims=True)
                self.weights[0] /= np.maximum(norms / given["max_norm"], 1)
            elif self.oracle.steps == step:
                continue
            elif name == "MovingAverage":
                decays[index] = given["average_decay"]
            elif name == "SWA" and step % given["average_period"] == 0:
                decays[index] = self.snapshots[index] / (self.snapshots[index] + 1)
                self.snapshots[index] += 1
            elif name == "Lookahead" and (step + 1) % given["sync_period"] == 0:
                self.blend(index, 1 - given["slow_step_size"])
                self.oracle.weights = [slow.copy() for slow in self.kept[index]]
        for index, decay in decays.items():
            self.blend(index, decay)
