"""The package as users get it: built elsewhere, and run outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

pytest.importorskip("auditwheel", reason="Only the development environment has the build tools.")
pytestmark = pytest.mark.slow

# Other tests cover the optimized code, which takes several times as long to compile.
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("TF_SPARSE_OPTIM")}
ENVIRONMENT["CXXFLAGS"] = "-O0"
WARNING = "running its slower TensorFlow path"


def git(directory, *arguments):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *author, *arguments], cwd=directory, text=True)


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout, without what git ignores."""
    copy = tmp_path / "source"
    for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


def install_and_train(requirement, directory, **environment):
    """Returns the library's status and what went to standard error."""
    site = directory / "site"
    options = {"cwd": directory, "timeout": 900, "env": ENVIRONMENT | environment}
    pip = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run_python(*pip, "--target", site, requirement, **options)
    options["env"]["PYTHONPATH"] = str(site)
    done = run_python("-W", "always::UserWarning", ROOT / "tests/native/first_step.py", **options)
    package, status = done.stdout.splitlines()
    assert package.startswith(str(site)) and str(site) in status
    assert (site / "tf_sparse_optim/py.typed").exists()
    return status, done.stderr


def test_the_wheel_is_manylinux_and_installs_without_a_compiler(source, tmp_path):
    make = ["make", "wheel", f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/.installed"]
    subprocess.run(make, cwd=source, env=ENVIRONMENT, timeout=900, check=True)
    [wheel] = source.glob("dist/*.whl")
    assert "-py3-none-manylinux_" in wheel.name
    status, errors = install_and_train(wheel, tmp_path, CXX="false")
    assert status.startswith("loaded") and WARNING not in errors


def test_git_url(source, tmp_path):
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        git(source, *command)
    status, errors = install_and_train(f"git+{source.as_uri()}", tmp_path)
    assert status.startswith("loaded") and WARNING not in errors


def test_without_a_compiler_it_installs_and_warns_once(source, tmp_path):
    status, errors = install_and_train(source, tmp_path, CXX="false")
    assert status.startswith("not loaded") and errors.count(WARNING) == 1
