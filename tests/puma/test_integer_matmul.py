"""Both paths against the plain loops, bit for bit."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from tests.reference import crossbar as reference
from tf_sparse_optim.native import _library
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.puma import Crossbar, Device, integer_matmul


def random_device(random):
    flaws = {
        "program_noise": random.uniform(0, 0.3),
        "stuck_off": random.uniform(0, 0.2),
        "stuck_on": random.uniform(0, 0.2),
        "drift_exponent": random.uniform(0, 0.2),
    }
    chosen = {name: value for name, value in flaws.items() if random.random() < 0.6}
    return Device(**chosen, age=random.choice([0.1, 50.0]), seed=int(random.integers(2**32)))


def random_crossbar(random, most_bits):
    def pick(*options):
        return options[random.integers(len(options))]

    while True:
        with contextlib.suppress(ValueError):  # Wide draws can overflow.
            return Crossbar(
                rows=pick(1, 3, 8, 17, 64, 128, 300),
                cols=pick(1, 128),
                weight_bits=min(pick(2, 3, 5, 8, 9, 16, 16, 17, 24, 32), most_bits),
                input_bits=min(pick(2, 3, 5, 8, 9, 16, 16, 17, 24, 32), most_bits),
                cell_bits=pick(1, 2, 2, 3, 4, 8, 15, 16),
                dac_bits=pick(1, 1, 1, 2, 3, 4, 8, 16),
                adc_bits=pick(None, 1, 3, 4, 5, 6, 8, 9, 12, 20, 32),
                adc_step=pick(1, 1, 1, 1, 2, 3, 6, 14, 1000),
                device=random_device(random) if random.random() < 0.3 else None,
                fill_from=pick("auto", "bottom", "top"),
            )


def random_codes(random, shape, low, high):
    """Uniform, bell-shaped, of one sign, or only the extremes."""
    return [
        random.integers(low, high + 1, shape),
        np.clip(np.rint(random.normal(0, high / 6, shape)), low, high).astype(np.int64),
        random.integers(0, high + 1, shape),
        random.choice([low, high, -1, 0], shape),
    ][random.integers(4)]


def random_case(seed, most_bits=32):
    random = np.random.default_rng(seed)
    c = random_crossbar(random, most_bits)
    batch, out = random.choice([1, 2, 9, 40]), random.choice([1, 5, 16, 35])
    depth = random.integers(1, 2 * c.rows + 2)
    x_top, w_top = 2 ** (c.input_bits - 1) - 1, 2 ** (c.weight_bits - 1) - 1
    x = random_codes(random, (batch, depth), -x_top - (c.dac_bits == 1), x_top)
    return x, random_codes(random, (depth, out), -w_top, w_top), c


@pytest.fixture(scope="module")
def cases():
    drawn = [random_case(seed) for seed in range(400)]
    return [(*case, reference.integer_matmul(*case)) for case in drawn]


@pytest.mark.medium(but=["avx2"])
def test_native_path_equals_the_loops(isa, cases):
    for x, w, crossbar, expected in cases:
        assert_array_equal(integer_matmul(x, w, crossbar), expected, str(crossbar))


@pytest.mark.medium(but=["avx2-128", "avx512-128"])
@pytest.mark.parametrize("rows", [5, 17, 128, 300])
def test_usual_designs_with_every_input_width(isa, rows):
    """These have a kernel of their own, which the draws above seldom reach."""
    random = np.random.default_rng(rows)
    for bits in range(2, 18):
        adc = {"adc_bits": rows.bit_length() - 2, "adc_step": [1, 2, 1, 6][bits % 4 - rows % 2]}
        crossbar = Crossbar(rows=rows, weight_bits=6, input_bits=bits, **adc)
        x = random_codes(random, (35, rows + 9), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        w = random_codes(random, (rows + 9, 21), -31, 31)
        assert_array_equal(integer_matmul(x, w, crossbar), reference.integer_matmul(x, w, crossbar))


@pytest.mark.medium
@pytest.mark.parametrize("first", [0, pytest.param(50, marks=pytest.mark.slow)])
def test_tensorflow_path_equals_the_loops(monkeypatch, first):
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    for seed in range(first, first + 50):
        case = random_case(seed, most_bits=32 if seed % 8 == 0 else 6)
        assert_array_equal(integer_matmul(*case), reference.integer_matmul(*case), str(case[2]))


@pytest.mark.slow(but=["crossbar2"])
@pytest.mark.parametrize(
    "crossbar",
    [
        Crossbar(rows=32, adc_bits=4),
        Crossbar(adc_bits=5, adc_step=14, dac_bits=3),
        Crossbar(rows=50, device=Device(0.1, 0, 0.05, 0.05, 0.1, age=9, seed=3)),
        Crossbar(50, cell_bits=4, adc_bits=None, device=Device(0.01, seed=3), fill_from="top"),
    ],
)
def test_xla_equals_the_loops(crossbar):
    random = np.random.default_rng(0)
    x, w = random.integers(-32767, 32768, (5, 70)), random.integers(-32767, 32768, (70, 6))
    compiled = tf.function(lambda x, w: integer_matmul(x, w, crossbar), jit_compile=True)
    assert_array_equal(compiled(x, w), reference.integer_matmul(x, w, crossbar))
    w[0, 0] = 32768
    assert_array_equal(compiled(x, w), -(2**63))


@pytest.mark.parametrize(
    ("x_code", "w_code"), [(-32768, 32767), (-32768, -32767), (32767, 32639), (-32768, -32640)]
)
def test_extreme_codes_do_not_overflow(isa, x_code, w_code):
    x, w = np.full((3, 1100), x_code), np.full((1100, 17), w_code)
    assert_array_equal(integer_matmul(x, w, Crossbar(adc_bits=9)), x @ w)
    assert_array_equal(integer_matmul(x, w, Crossbar(rows=1024, adc_bits=12)), x @ w)
    assert_array_equal(integer_matmul(x, w), reference.integer_matmul(x, w, Crossbar()))


@pytest.mark.parametrize(("cells", "expected"), [(85, 255), (86, 255), (84, 252)])
def test_the_default_adc_clips_just_above_255(path, cells, expected):
    w = np.zeros((128, 2), np.int64)
    w[:cells, 0], w[0, 1] = 3, 3
    assert_array_equal(integer_matmul(np.ones((1, 128), np.int64), w), [[expected, 3]])


@pytest.mark.slow(but=["native-16-7-3-top", "tensorflow-6-2-1-bottom"])
@pytest.mark.parametrize("fill_from", ["bottom", "top"])
@pytest.mark.parametrize(("bits", "cell_bits", "dac_bits"), [(6, 2, 1), (16, 7, 3), (23, 2, 8)])
def test_without_an_adc_only_the_total_is_rounded(path, fill_from, bits, cell_bits, dac_bits):
    device, random = Device(0.01, stuck_on=0.01, seed=1), np.random.default_rng(0)
    design = {"adc_bits": None, "device": device, "fill_from": fill_from}
    crossbar = Crossbar(32, 32, bits, bits, cell_bits, dac_bits, **design)
    top = 2 ** (bits - 1)
    x, w = random.integers(1 - top, top, (3, 40)), random.integers(1 - top, top, (40, 19))
    assert_array_equal(integer_matmul(x, w, crossbar), reference.integer_matmul(x, w, crossbar))


def test_ties_round_to_even(path):
    crossbar = Crossbar(weight_bits=7, input_bits=2, cell_bits=6, adc_step=14)
    assert_array_equal(
        integer_matmul([[1]], [[7, 21, 35, 49, 63]], crossbar), [[0, 28, 28, 56, 56]]
    )


@pytest.mark.medium(but=["None"])
@pytest.mark.parametrize("device", [None, Device(program_noise=0.1, seed=1)])
def test_many_tasks_on_any_number_of_threads(native, monkeypatch, device):
    random = np.random.default_rng(0)
    crossbar = Crossbar(weight_bits=8, input_bits=6, adc_bits=5, device=device)
    x, w = random.integers(-32, 32, (1100, 140)), random.integers(-127, 128, (140, 150))
    expected = reference.integer_matmul(x, w, crossbar)
    for threads in (1, 2, 7):
        monkeypatch.setattr(_library, "threads", lambda threads=threads: threads)
        assert_array_equal(integer_matmul(x, w, crossbar), expected)


@pytest.mark.parametrize(("batch", "depth", "out"), [(0, 3, 2), (2, 0, 2), (2, 3, 0), (0, 9, 2)])
def test_empty_operands(path, batch, depth, out):
    x, w = np.ones((batch, depth), np.int32), np.ones((depth, out), np.int32)
    crossbar = Crossbar(rows=4, adc_bits=2, weight_bits=3, input_bits=3)
    assert_array_equal(integer_matmul(x, w, crossbar), x @ w)
    assert integer_matmul(x, w, crossbar).shape == (batch, out)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize(
    ("x", "w", "name"),
    [(32768, 1, "x_codes"), (-32769, 1, "x_codes"), (1, -32768, "w_codes"), (1, 2**32, "w_codes")],
)
def test_codes_out_of_range_are_errors(path, wrap, x, w, name):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"`{name}` must be from"):
        wrap(integer_matmul)(tf.constant([[x]], tf.int64), tf.constant([[w]], tf.int64))


def test_a_magnitude_has_no_room_for_the_lowest_twos_complement_code(path):
    with pytest.raises(tf.errors.InvalidArgumentError, match="from -32767 to 32767"):
        integer_matmul([[-32768]], [[1]], Crossbar(dac_bits=3))


def test_bad_operands():
    with pytest.raises(TypeError, match="`x_codes` must hold integers"):
        integer_matmul([[0.5]], [[1]])
    with pytest.raises(ValueError, match="`w_codes` must be a matrix"):
        integer_matmul([[1]], [1])
    with pytest.raises(ValueError, match=r"\(1, 2\) and \(1, 1\)"):
        integer_matmul([[1, 1]], [[1]])
    with pytest.raises(ValueError, match="40000 inputs could need 64 bits"):
        wide = Crossbar(weight_bits=24, input_bits=24)
        integer_matmul(np.ones((1, 40000), int), np.ones((40000, 1), int), wide)


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": tf.ones([2, 3])},
        {"kernel": tf.ones([1, 1, 4, 2])},
        {"kernel": tf.ones([0, 1, 3, 2])},
        {"groups": 2},
        {"groups": 0},
        {"window": [0, 1, 1, 1]},
        {"window": [1]},
        {"ranges": [1.0]},
        {"ranges": [np.nan, 0.0]},
        {"rows": 0},
        {"cell_bits": 0},
        {"adc_step": 0},
        {"fraction_bits": 14},
        {"read_noise": 1.0},
        {"peaks": [1.0]},
        {"weight_shift": 25},
        {"chip": [1.0]},
        {"given": [np.ones((8, 3, 2), "f")]},
        {"per_vector": True, "peaks": [1.0, 1.0]},
        {"fraction_bits": 14, "normals": [0] * 2**16, "given": [np.ones((8, 2, 2), "f")]},
        {"chip": [-1.0, 0.0, 1.0]},
    ],
)
def test_the_op_refuses_what_it_cannot_run(native, change):
    good = {"inputs": tf.ones([2, 1, 1, 3]), "kernel": tf.ones([1, 1, 3, 2]), "ranges": [0.0, 0.0]}
    good |= {"normals": [], "read_seed": 0, "window": [1, 1, 1, 1], "groups": 1, "threads": 1}
    good |= {"rows": 8, "weight_bits": 8, "input_bits": 8, "cell_bits": 2, "dac_bits": 1}
    good |= {"adc_step": 1, "adc_top": 255, "peaks": [], "chip": [0.0, 0.0, 1.0], "given": []}
    assert_array_equal(kernels().tso_crossbar(**good), 3)
    with pytest.raises(tf.errors.InvalidArgumentError):
        kernels().tso_crossbar(**{**good, **change})
