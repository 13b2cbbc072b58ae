"""What both sides of the analog benchmark work on. It needs only NumPy."""

import numpy as np

SEEDS = range(3)
TIMES = {"at once": 0, "an hour": 3600, "a day": 86_400, "a year": 31_536_000}
# Whether there is a device, and whether each column has a scale.
TILES = {"no device": (False, True), "default": (True, True), "one scale": (True, False)}
OHMS, RATE = 2.5, 0.01


def operands(seed: int, is_normal: bool) -> tuple[np.ndarray, np.ndarray]:
    """Inputs uniform in ±1, and a kernel."""
    random = np.random.default_rng(seed)
    kernel = random.standard_normal((512, 512)) if is_normal else random.uniform(-1, 1, (512, 512))
    return np.float32(random.uniform(-1, 1, (128, 512))), np.float32(kernel)


def error(y: np.ndarray, x: np.ndarray, kernel: np.ndarray) -> float:
    return float(np.linalg.norm(y - x @ kernel) / np.linalg.norm(x @ kernel))


def timed() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, a kernel and errors."""
    normal = np.random.default_rng(0).standard_normal
    x, kernel, errors = (
        normal(shape, np.float32) for shape in ((128, 512), (512,) * 2, (128, 512))
    )
    return x, kernel / 20, errors / 100


def array() -> np.ndarray:
    """In microsiemens."""
    return np.random.default_rng(0).uniform(0.01, 25, (128, 128))
