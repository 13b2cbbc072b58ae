"""Optimizers that cost only the rows that a batch touches, and wrappers that keep it so."""

from tf_sparse_optim.optimizers._addons import load_addons_checkpoint
from tf_sparse_optim.optimizers._cyclical import (
    CyclicalLearningRate,
    ExponentialCyclicalLearningRate,
    Triangular2CyclicalLearningRate,
    TriangularCyclicalLearningRate,
)
from tf_sparse_optim.optimizers._rules.adadelta import SparseAdadelta
from tf_sparse_optim.optimizers._rules.adagrad import SparseAdagrad
from tf_sparse_optim.optimizers._rules.adam import LazyAdam, SparseAdam, SparseAdamW
from tf_sparse_optim.optimizers._rules.adamax import SparseAdamax
from tf_sparse_optim.optimizers._rules.cocob import COCOB
from tf_sparse_optim.optimizers._rules.conditional_gradient import ConditionalGradient
from tf_sparse_optim.optimizers._rules.debiased_nesterov import DebiasedNesterov
from tf_sparse_optim.optimizers._rules.ftrl import SparseFtrl
from tf_sparse_optim.optimizers._rules.lamb import LAMB
from tf_sparse_optim.optimizers._rules.nadam import SparseNadam
from tf_sparse_optim.optimizers._rules.novograd import NovoGrad
from tf_sparse_optim.optimizers._rules.power_adam import PowerAdam
from tf_sparse_optim.optimizers._rules.proximal_adagrad import ProximalAdagrad
from tf_sparse_optim.optimizers._rules.rectified_adam import AdaBelief, RectifiedAdam
from tf_sparse_optim.optimizers._rules.reweighted_adam import ReweightedAdam
from tf_sparse_optim.optimizers._rules.rmsprop import SparseRMSprop
from tf_sparse_optim.optimizers._rules.sgd import SparseSGD
from tf_sparse_optim.optimizers._rules.variational_sgd import VariationalSGD
from tf_sparse_optim.optimizers._rules.yogi import Yogi
from tf_sparse_optim.optimizers._wrappers.averaging import SWA, MovingAverage
from tf_sparse_optim.optimizers._wrappers.lookahead import Lookahead
from tf_sparse_optim.optimizers._wrappers.variable_clipping import VariableClipping

__all__ = [
    "SparseSGD",
    "DebiasedNesterov",
    "SparseAdagrad",
    "SparseAdadelta",
    "SparseRMSprop",
    "SparseAdam",
    "SparseAdamW",
    "SparseNadam",
    "SparseAdamax",
    "SparseFtrl",
    "LazyAdam",
    "PowerAdam",
    "ReweightedAdam",
    "VariationalSGD",
    "RectifiedAdam",
    "AdaBelief",
    "Yogi",
    "ProximalAdagrad",
    "LAMB",
    "NovoGrad",
    "COCOB",
    "ConditionalGradient",
    "MovingAverage",
    "SWA",
    "Lookahead",
    "VariableClipping",
    "CyclicalLearningRate",
    "TriangularCyclicalLearningRate",
    "Triangular2CyclicalLearningRate",
    "ExponentialCyclicalLearningRate",
    "load_addons_checkpoint",
]
