"""Compiles `_bridge.cc` for the installed TensorFlow, once, into the user's cache."""

import hashlib
import os
import platform
import shlex
import subprocess
from pathlib import Path

import tensorflow as tf

CACHE = "TF_SPARSE_OPTIM_CACHE"
SOURCE = Path(__file__).with_name("_bridge.cc")


class BridgeError(Exception):
    """Its message is the cause and the cure."""


def command(target: Path) -> list[str]:
    """Builds the bridge. TensorFlow's wheels are built with NDEBUG, which changes its classes."""
    flags = ["-O1", "-DNDEBUG", "-fPIC", "-shared", "-isystem", tf.sysconfig.get_include()]
    flags += [*tf.sysconfig.get_compile_flags(), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    files = [str(SOURCE), *tf.sysconfig.get_link_flags(), "-o", str(target)]
    return [*shlex.split(os.environ.get("CXX") or "c++"), *flags, *files]


def _place() -> Path:
    """`tensorflow` and `tensorflow-cpu` share a version, and differ in their build's details."""
    build = tf.version.GIT_VERSION, tf.version.COMPILER_VERSION, tf.sysconfig.get_build_info()
    sizes = sorted(file.stat().st_size for file in Path(tf.sysconfig.get_lib()).glob("lib*.so*"))
    key = repr((build, sizes, platform.machine(), platform.libc_ver(), SOURCE.read_text()))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get(CACHE) or Path(home, "tf_sparse_optim")).absolute()
    return folder / f"bridge-{tf.__version__}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"


def _compile(target: Path) -> None:
    tf.get_logger().info("tf_sparse_optim is compiling %s. That happens once.", target)
    cure = "Install a C++17 compiler, or name one in CXX, and run `python -m tf_sparse_optim` once"
    partial = target.with_suffix(".partial")
    try:
        subprocess.run(command(partial), check=True, capture_output=True, text=True)
    except OSError as error:
        raise BridgeError(f"there is no compiler for one ({error}). {cure}") from None
    except subprocess.CalledProcessError as error:
        said = [line for line in error.stderr.splitlines() if "error" in line] or [error.returncode]
        raise BridgeError(f"{error.cmd[0]} failed to build one ({said[0]}). {cure}") from None
    partial.replace(target)


def built() -> Path:
    """The bridge's file. Of processes that start together, one compiles it and the others wait."""
    import fcntl  # Windows has none, and never gets here.

    target = _place()
    try:
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not target.exists():
                    _compile(target)
    except OSError as error:
        raise BridgeError(
            f"one cannot be kept in {target.parent} ({error.strerror}). Set {CACHE} to a folder "
            "that can be written"
        ) from None
    return target
