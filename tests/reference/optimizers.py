"""The optimizers in float64 NumPy, on dense arrays, written from their formulas.

A rule gets the touched rows `w` and `g`, their slots `s` (created on first use), the arguments `c`,
the rate, the step `t` and each row's count of touches `n`. It returns the new rows.
"""

import collections
import types

import numpy as np


def _square(g, c):
    if not c.get("rowwise"):
        return g**2
    return np.broadcast_to((g**2).mean(axis=tuple(range(1, g.ndim)), keepdims=True), g.shape)


def _power(beta, c, t, n):
    kind = c.get("bias_correction", "global")
    return 0.0 if kind is None else beta ** (t if kind == "global" else n)


def _moments(g, s, c):
    b1, b2 = c.get("beta_1", 0.9), c.get("beta_2", 0.999)
    s["m"] = b1 * s["m"] + (1 - b1) * g
    s["v"] = b2 * s["v"] + (1 - b2) * _square(g, c)
    return b1, b2


def sgd(w, g, s, c, x):
    mu = c.get("momentum", 0.0)
    s["m"] = mu * s["m"] - x.lr * g
    return w + (mu * s["m"] - x.lr * g if c.get("nesterov") else s["m"])


def debiased_nesterov(w, g, s, c, x):
    mu = c.get("momentum", 0.9)
    p = _power(mu, c, x.t, x.n)
    s["m"] = mu * s["m"] + (1 - mu) * g
    return w - x.lr * (mu * s["m"] / (1 - mu * p) + (1 - mu) * g / (1 - p))


def adagrad(w, g, s, c, x):
    s["sum"] = s["sum"] + _square(g, c)
    total = s["sum"] + c.get("initial_accumulator_value", 0.1)
    return w - x.lr * g / np.sqrt(total + c.get("epsilon", 1e-7))


def adadelta(w, g, s, c, x):
    rho, epsilon = c.get("rho", 0.95), c.get("epsilon", 1e-7)
    s["g"] = rho * s["g"] + (1 - rho) * g**2
    step = np.sqrt((s["d"] + epsilon) / (s["g"] + epsilon)) * g
    s["d"] = rho * s["d"] + (1 - rho) * step**2
    return w - x.lr * step


def rmsprop(w, g, s, c, x):
    rho = c.get("rho", 0.9)
    s["v"] = rho * s["v"] + (1 - rho) * g**2
    s["mean"] = rho * s["mean"] + (1 - rho) * g * c.get("centered", False)
    root = np.sqrt(np.maximum(s["v"] - s["mean"] ** 2, 0) + c.get("epsilon", 1e-7))
    s["m"] = c.get("momentum", 0.0) * s["m"] + x.lr * g / root
    return w - s["m"]


def adam(w, g, s, c, x):
    b1, b2 = _moments(g, s, c)
    s["peak"] = np.maximum(s["peak"], s["v"])
    alpha = x.lr * np.sqrt(1 - _power(b2, c, x.t, x.n)) / (1 - _power(b1, c, x.t, x.n))
    root = np.sqrt(s["peak" if c.get("amsgrad") else "v"])
    return w - alpha * s["m"] / (root + c.get("epsilon", 1e-7))


def nadam(w, g, s, c, x):
    b1, b2 = _moments(g, s, c)
    u = b1 * (1 - 0.5 * 0.96 ** np.arange(1, x.t + 2))
    m = u[-1] * s["m"] / (1 - u.prod()) + (1 - u[-2]) * g / (1 - u[:-1].prod())
    return w - x.lr * m / (np.sqrt(s["v"] / (1 - b2**x.t)) + c.get("epsilon", 1e-7))


def adamax(w, g, s, c, x):
    if c.get("clip_multiplier"):
        limit = c["clip_multiplier"] * s["u"] + c.get("clip_epsilon", 1e-4)
        g = np.clip(g, -limit, limit)
    b1, b2 = _moments(g, s, c)
    s["u"] = np.maximum(b2 * s["u"], np.abs(g))
    return w - x.lr / (1 - _power(b1, c, x.t, x.n)) * s["m"] / (s["u"] + c.get("epsilon", 1e-7))


def ftrl(w, g, s, c, x):
    power, l1 = -c.get("learning_rate_power", -0.5), c.get("l1_regularization_strength", 0.0)
    old = s["sum"] + c.get("initial_accumulator_value", 0.1)
    s["sum"], new = s["sum"] + g**2, old + g**2
    shrunk = g + 2 * c.get("l2_shrinkage_regularization_strength", 0.0) * w
    s["z"] = s["z"] + shrunk - (new**power - old**power) / x.lr * w
    quadratic = (new**power + c.get("beta", 0.0)) / x.lr
    quadratic = quadratic + 2 * c.get("l2_regularization_strength", 0.0)
    return -np.sign(s["z"]) * np.maximum(np.abs(s["z"]) - l1, 0) / quadratic


def reweighted_adam(w, g, s, c, x):
    # Weighted sums over the sums of their weights, rather than the product's recursion.
    means = []
    for name, value in (("beta_1", g), ("beta_2", g**2)):
        s[name] = c.get(name, 0.9) * s[name] + value
        s[name + "_weight"] = c.get(name, 0.9) * s[name + "_weight"] + 1
        means.append(s[name] / s[name + "_weight"])
    gamma = c.get("gamma", 0.05)
    step = (1 - gamma) * means[0] + gamma * g
    return w - x.lr * step / np.sqrt(means[1] + c.get("epsilon", 1e-7))


def power_adam(w, g, s, c, x):
    (b1, b2), p = _moments(g, s, c), c.get("power", 0.7)
    alpha = x.lr * (1 - b2**x.t) ** p / (1 - b1**x.t)
    w = w - alpha * s["m"] / (s["v"] ** p + c.get("epsilon", 1e-8))
    return w * (1 - c.get("sparse_regularization" if x.sparse else "dense_regularization", 0.0))


def variational_sgd(w, g, s, c, x):
    d, delta = c.get("preconditioner_decay_rate", 0.95), g - s["mean"]
    s["mean"] = s["mean"] + np.where(x.n == 1, 1, 1 - d) * delta
    s["var"] = d * (s["var"] + (1 - d) * delta**2)
    variance = np.clip(s["var"], 1e-12, 1e12)
    if c.get("use_single_learning_rate"):
        variance = variance.mean()
    cap = c.get("burnin_max_learning_rate", 1e-6) if x.t <= c.get("burnin", 25) else x.lr
    return w - np.minimum(2 / (c["total_num_examples"] * variance), cap) * g


def _rectified(w, s, c, x, b1, b2, epsilon):
    s["peak"] = np.maximum(s["peak"], s["v"])
    m, root = (
        s["m"] / (1 - b1**x.t),
        np.sqrt(s["peak" if c.get("amsgrad") else "v"] / (1 - b2**x.t)),
    )
    if not c.get("rectify", True):
        return w - x.lr * m / (root + epsilon)
    most = 2 / (1 - b2) - 1
    if (n := most - 2 * x.t * b2**x.t / (1 - b2**x.t)) < c.get("sma_threshold", 5):
        return w - x.lr * m
    r = np.sqrt((n - 4) / (most - 4) * (n - 2) / (most - 2) * most / n)
    return w - x.lr * r * m / (root + epsilon)


def rectified_adam(w, g, s, c, x):
    return _rectified(w, s, c, x, *_moments(g, s, c), c.get("epsilon", 1e-7))


def adabelief(w, g, s, c, x):
    b1, b2, epsilon = c.get("beta_1", 0.9), c.get("beta_2", 0.999), c.get("epsilon", 1e-14)
    s["m"] = b1 * s["m"] + (1 - b1) * g
    s["v"] = b2 * s["v"] + (1 - b2) * (g - s["m"]) ** 2 + epsilon
    return _rectified(w, s, c, x, b1, b2, epsilon)


def _proximal(w, rate, c):
    l1, l2 = (rate * c.get(f"l{k}_regularization_strength", 0) for k in (1, 2))
    return np.sign(w) * np.maximum(np.abs(w) - l1, 0) / (1 + l2)


def yogi(w, g, s, c, x):
    b1, b2, first = (
        c.get("beta1", 0.9),
        c.get("beta2", 0.999),
        c.get("initial_accumulator_value", 1e-6),
    )
    excess = g**2 - s["v"] - first
    sign = np.tanh(10 * excess) if c.get("activation") == "tanh" else np.sign(excess)
    s["v"], s["m"] = s["v"] + (1 - b2) * sign * g**2, b1 * s["m"] + (1 - b1) * g
    rate = x.lr * np.sqrt(1 - b2**x.t) / (1 - b1**x.t)
    rate = rate / (np.sqrt(s["v"] + first) + c.get("epsilon", 1e-3))
    return _proximal(w - rate * s["m"], rate, c)


def proximal_adagrad(w, g, s, c, x):
    s["sum"] = s["sum"] + g**2
    rate = x.lr / np.sqrt(s["sum"] + c.get("initial_accumulator_value", 0.1))
    return _proximal(w - rate * g, rate, c)


def lamb(w, g, s, c, x):
    b1, b2 = _moments(g, s, c)
    u = s["m"] / (1 - b1**x.t) / (np.sqrt(s["v"] / (1 - b2**x.t)) + c.get("epsilon", 1e-6))
    u = u + x.decay * w
    adapts = w.any() and u.any() and f"v{x.index}" not in c.get("exclude_from_layer_adaptation", ())
    return w - x.lr * u * (np.sqrt((w**2).sum() / (u**2).sum()) if adapts else 1)


def novograd(w, g, s, c, x):
    b1, b2, own = c.get("beta_1", 0.9), c.get("beta_2", 0.999), x.of_variable
    own["v"] = (g**2).sum() if x.t == 1 else b2 * own["v"] + (1 - b2) * (g**2).sum()
    own["peak"] = max(own["peak"], own["v"])
    u = (
        g / (np.sqrt(own["peak" if c.get("amsgrad") else "v"]) + c.get("epsilon", 1e-7))
        + x.decay * w
    )
    s["m"] = b1 * s["m"] - x.lr * u * (1 - b1 if c.get("grad_averaging") and x.t > 1 else 1)
    return w + s["m"]


def cocob(w, g, s, c, x):
    s["L"] = np.maximum(np.maximum(s["L"], np.abs(g)), 1e-8)
    s["G"], s["S"] = s["G"] + np.abs(g), s["S"] + g
    s["R"], first = np.maximum(s["R"] - g * s["bet"], 0), w - s["bet"]
    most = np.maximum(s["G"] + s["L"], c.get("alpha", 100) * s["L"])
    s["bet"] = -s["S"] / (s["L"] * most) * (s["L"] + s["R"])
    return first + s["bet"]


def conditional_gradient(w, g, s, c, x):
    corner = g / (np.sqrt((g**2).sum()) + c.get("epsilon", 1e-7))
    if c.get("ord") == "nuclear":
        left, _, right = np.linalg.svd(g.reshape(len(g), -1))
        corner = np.outer(left[:, 0], right[0]).reshape(g.shape)
    return x.lr * w - (1 - x.lr) * c.get("lambda_", 0.01) * corner


RULES = {
    "RectifiedAdam": rectified_adam,
    "AdaBelief": adabelief,
    "Yogi": yogi,
    "ProximalAdagrad": proximal_adagrad,
    "LAMB": lamb,
    "NovoGrad": novograd,
    "COCOB": cocob,
    "ConditionalGradient": conditional_gradient,
    "SparseSGD": sgd,
    "DebiasedNesterov": debiased_nesterov,
    "SparseAdagrad": adagrad,
    "SparseAdadelta": adadelta,
    "SparseRMSprop": rmsprop,
    "SparseAdam": adam,
    "SparseAdamW": adam,
    "LazyAdam": adam,
    "SparseNadam": nadam,
    "SparseAdamax": adamax,
    "SparseFtrl": ftrl,
    "ReweightedAdam": reweighted_adam,
    "PowerAdam": power_adam,
    "VariationalSGD": variational_sgd,
}


class Oracle:
    """An optimizer with its options. A gradient is an array, (ids, rows), or None."""

    def __init__(self, name, weights, **config):
        self.rule, self.config = RULES[name], config
        if name == "SparseAdamW":
            config.setdefault("weight_decay", 0.004)
        if name == "LAMB":
            config["exact"] = True
        self.of_variables = [collections.defaultdict(float) for _ in weights]
        self.weights = [np.array(w, np.float64, ndmin=1) for w in weights]
        self.average = [w.copy() for w in self.weights]
        self.slots = [collections.defaultdict(lambda w=w: np.zeros_like(w)) for w in self.weights]
        self.touches = [np.zeros(len(w)) for w in self.weights]
        self.sums = [np.zeros_like(w) for w in self.weights]
        self.touched = [np.zeros(len(w), bool) for w in self.weights]
        self.constraints, self.undecayed = {}, set()
        self.calls = self.steps = self.skipped = 0

    def step(self, gradients):
        c, every = self.config, self.config.get("gradient_accumulation_steps") or 1
        for total, touched, gradient in zip(self.sums, self.touched, gradients):
            if isinstance(gradient, tuple):
                np.add.at(total, gradient[0], np.asarray(gradient[1], np.float64))
                touched[gradient[0] if not c.get("exact") else ...] = True
            elif gradient is not None:
                total += gradient
                touched[:] = True
        before = self.steps
        if (self.calls + 1) % every == 0:
            scale = every * (c.get("loss_scale_factor") or 1)
            self._update([total / scale for total in self.sums], gradients)
        self.calls += 1
        if c.get("use_ema"):
            decay = c.get("ema_momentum", 0.99) * (before > 0)
            self.average = [decay * a + (1 - decay) * w for a, w in zip(self.average, self.weights)]
            if (before + 1) % c.get("ema_overwrite_frequency", np.inf) == 0:
                self.weights = [a.copy() for a in self.average]

    def _update(self, means, given):
        c = self.config
        lr = c.get("learning_rate", c.get("max_learning_rate", 0))
        lr = float(lr(self.calls) if callable(lr) else np.float32(lr))
        lr /= 1 + c.get("decay", 0.0) * self.steps
        self.steps += 1
        if total := c.get("total_steps"):
            peak = total * c["warmup_proportion"]
            lr = np.interp(self.steps, [0, peak, total], [0, lr, c["min_lr"]])
        for g, touched in zip(means, self.touched):
            if c.get("skip_nonfinite"):
                bad = ~np.isfinite(g).reshape(len(g), -1).all(axis=1)
                self.skipped += bad.sum()
                g[bad], touched[bad] = 0, False
        norms = [np.linalg.norm(g.ravel()) for g in means]
        for i, (w, g, rows) in enumerate(zip(self.weights, means, self.touched)):
            for limit, norm in (
                ("clipnorm", norms[i]),
                ("global_clipnorm", np.hypot.reduce(norms)),
            ):
                if norm > c.get(limit, np.inf):
                    g = g * c[limit] / norm
            g = np.clip(g, -c.get("clipvalue", np.inf), c.get("clipvalue", np.inf))
            if rows.any():
                self._apply(i, w, g, rows, lr, isinstance(given[i], tuple))
            self.sums[i][:], rows[:] = 0, False

    def _apply(self, i, w, g, rows, lr, sparse):
        self.touches[i][rows] += 1
        n = self.touches[i][rows].reshape(-1, *[1] * (w.ndim - 1))
        slots = collections.defaultdict(lambda: np.zeros_like(w[rows]))
        slots.update({name: values[rows] for name, values in self.slots[i].items()})
        decay = 0 if i in self.undecayed else self.config.get("weight_decay", 0)
        moment = types.SimpleNamespace(lr=lr, t=self.steps, n=n, sparse=sparse, decay=decay)
        moment.index, moment.of_variable = i, self.of_variables[i]
        decay *= 0 if self.rule in (lamb, novograd) else lr
        new = self.rule(w[rows] * (1 - decay), g[rows], slots, self.config, moment)
        w[rows] = self.constraints.get(i, lambda same: same)(new)
        for name, values in slots.items():
            self.slots[i][name][rows] = values
