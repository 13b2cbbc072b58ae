"""The optimizers' driver, under the compiler's sanitizers."""

import platform
import runpy
import shutil
import subprocess

import pytest

from tests.support import ROOT

SOURCES = [
    *(
        ROOT / f"custom_ops/optimizers/{name}.cc"
        for name in ("driver_test", "driver", "grouping", "pool")
    ),
    *sorted(ROOT.glob("custom_ops/runtime/*.cc")),
]


def without_address_randomization():
    """A command's prefix. Older sanitizers cannot place their memory under recent kernels."""
    prefix = ["setarch", platform.machine(), "--addr-no-randomize"]
    works = shutil.which("setarch") and not subprocess.run([*prefix, "true"]).returncode
    return prefix if works else []


@pytest.mark.once
@pytest.mark.packaging
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_driver_is_clean(sanitizers, compile_cxx, tmp_path):
    # One file, unoptimized: the standard headers and inlining are most of the compile time.
    source, program = tmp_path / "all.cc", tmp_path / "driver_test"
    source.write_text("".join(f'#include "{path}"\n' for path in SOURCES))
    flags = [*runpy.run_path(ROOT / "custom_ops/flags.bzl")["COPTS"], "-O0", "-g1"]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    compile_cxx(*flags, source, "-o", program)
    command = [*without_address_randomization(), program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", ""), done.stderr
