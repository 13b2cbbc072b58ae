"""The resistance of an array's rows and columns."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim.puma._hardware.fields import Described, check_field
from tf_sparse_optim.puma._hardware.loops import fold


@register
@dataclasses.dataclass(frozen=True)
class Wires(Described):
    """Resistive rows and columns, for an `AnalogTile`.

    A source reaches its row's first cell through one segment, and a column reaches ground through
    one segment after its last cell. The other ends are open. The circuit is linear, so for every
    input it acts as one matrix, which is found once, when the array is programmed. That does not
    hold for nonlinear cells, or for rows that transistors switch off.

    Args:
        row: Ohms of a row, from one cell to the next.
        col: Ohms of a column, likewise.
        exact: Solves Kirchhoff's equations, in `rows * cols**3` operations. False, and training
            with `HardwareAware`, divide each conductance by 1 plus the drop that ideal currents
            would cause on its way.

    Example:

    >>> tso.puma.Wires(row=100, col=200).effective([[100.0]]).numpy().round(4).tolist()
    [[97.0874]]

    Paper: Joksas and Mehonic, "badcrossbar", SoftwareX 12, 100617 (2020), for the circuit.
    """

    row: float
    col: float
    exact: bool = True

    def __post_init__(self) -> None:
        for name in ("row", "col"):
            check_field(self, name, arguments.number, at_least=0, hint="It is in ohms.")
        check_field(self, "exact", arguments.flag)

    @tf.autograph.experimental.do_not_convert
    def effective(self, conductances: Any) -> tf.Tensor:
        """The float64 matrix that takes an array's row voltages to its column currents.

        Args:
            conductances: `[..., rows, columns]`, in microsiemens, as the result is.
        """
        g = tf.cast(tf.convert_to_tensor(conductances, dtype_hint=tf.float64), tf.float64)
        if g.shape.rank < 2 or not g.shape.is_fully_defined() or 0 in g.shape:
            raise ValueError(f"`conductances` must be matrices of a known shape, got {g.shape}.")
        if tf.executing_eagerly() and not tf.reduce_all(tf.math.is_finite(g) & (g >= 0)):
            raise ValueError("`conductances` must be finite, and at least 0.")
        row, col = self.row * 1e-6, self.col * 1e-6
        if not self.exact:
            return _approximate(g, row, col)
        return tf.reshape(_exact(tf.reshape(g, [-1, *g.shape[-2:]]), row, col), g.shape)


def _approximate(g: tf.Tensor, row: float, col: float) -> tf.Tensor:
    along_rows = tf.cumsum(tf.cumsum(g, -1, reverse=True), -1)
    along_columns = tf.cumsum(tf.cumsum(g, -2), -2, reverse=True)
    return g / (1 + row * along_rows + col * along_columns)


def _exact(g: tf.Tensor, row: float, col: float) -> tf.Tensor:
    """Takes in one row after another, as the Norton equivalent of all above a cut of the columns.

    `currents` are what each source drives through the cut if it is grounded, and `load` is `col`
    times the admittance that the cut sees. No resistance divides, so either may be 0.
    """
    arrays, m, n = g.shape.as_list()
    eye = tf.eye(n, batch_shape=[arrays], dtype=g.dtype)
    ladder, beside = np.append(np.full(n - 1, 2.0), 1), -tf.ones([arrays, n], g.dtype)

    def add_row(i: tf.Tensor, state: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        load, currents = state
        cells = tf.gather(g, i, axis=1)
        bands = tf.stack([beside, ladder + row * cells, beside], 1)
        inverse = tf.linalg.tridiagonal_solve(bands, eye, partial_pivoting=False)
        driven = cells[:, :, None] * inverse
        load += (eye - row * driven) * (col * cells[:, None, :])
        currents += driven[:, :, :1] * tf.one_hot(i, m, dtype=g.dtype)
        passed = tf.linalg.inv(eye + load)
        return eye - passed, tf.matmul(passed, currents)

    start = tf.zeros_like(eye), tf.zeros([arrays, n, m], g.dtype)
    return tf.linalg.matrix_transpose(fold(m, add_row, start)[1])
