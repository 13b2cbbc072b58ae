"""Tools for the tables of whole models, and for tables of your own."""

from tf_sparse_optim.tables._audit import audit
from tf_sparse_optim.tables._checkpoints.checkpoints import Checkpoints
from tf_sparse_optim.tables._convert import convert, lookup
from tf_sparse_optim.tables._resize import resize
from tf_sparse_optim.tables._to_stock import to_stock

__all__ = ["Checkpoints", "audit", "convert", "lookup", "resize", "to_stock"]
