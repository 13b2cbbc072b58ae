"""The environments of the peers and of older TensorFlows, installed on first use into `.envs/`.

python -m benchmarks.environments NAME...  # installs these
"""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent

# Each earlier minor TensorFlow with a Keras of its day, and both wheels where they differ.
_RELEASES = {
    "2.16": ("tensorflow-cpu", "2.16.2", "3.3.3"),
    "2.17": ("tensorflow-cpu", "2.17.1", "3.5.0"),
    "2.18": ("tensorflow-cpu", "2.18.1", "3.8.0"),
    "2.19": ("tensorflow-cpu", "2.19.1", "3.10.0"),
    "2.20": ("tensorflow", "2.20.0", "3.11.3"),
    "2.21": ("tensorflow", "2.21.0", "3.13.2"),
}
VERSIONS = ("addons", *_RELEASES, "keras3", "legacy")
_TESTING = ("hypothesis", "pytest", "pytest-xdist")
_IS_ARM = platform.machine() == "aarch64"  # It has no wheel of tensorflow-cpu, or of Addons.

# The arguments of each `pip install`. The addons environment also runs the whole test suite.
_INSTALLS = {
    "addons": [
        ["tensorflow==2.15.*", *_TESTING, "scikit-learn", "scipy"]
        + ([] if _IS_ARM else ["tensorflow-addons==0.23.*"])
    ],
    "torch": [["torch==2.13.0", "numpy"], ["--no-deps", "fbgemm-gpu-cpu==1.8.0"]],
    # aihwkit's wheel fails in torch 2.9 and 2.13. badcrossbar needs Cairo only for its plots.
    "analog": [
        ["aihwkit==1.1.0", "torch==2.10.0", "pathvalidate", "sigfig"],
        ["--no-deps", "badcrossbar==1.1.0"],
    ],
    # keras-hub 0.32 works with neither Keras 3.16 nor tokenizers 1.
    "hub": [
        ["keras-hub==0.32.0", "keras==3.15.*", "tokenizers<1", "huggingface_hub", "safetensors"],
        ["matplotlib"],
    ],
    **{
        name: [[f"{'tensorflow' if _IS_ARM else wheel}=={version}", f"keras=={keras}", *_TESTING]]
        for name, (wheel, version, keras) in _RELEASES.items()
    },
}


def _older_python() -> str:
    if sys.version_info < (3, 12):
        return sys.executable
    for name in filter(None, map(shutil.which, ("python3.11", "python3.10"))):
        if subprocess.run([name, "--version"], capture_output=True).returncode == 0:
            return name
    raise SystemExit("The older TensorFlows need Python 3.11. Put it on the PATH.")


def python(name: str) -> str:
    """The interpreter of an environment. "keras3" and "legacy" are the running one."""
    if name in ("keras3", "legacy"):
        return sys.executable
    home, installs = ROOT / ".envs" / name, _INSTALLS[name]
    interpreter, stamp = str(home / "bin/python"), home / ".installed"
    if not stamp.exists() or stamp.read_text() != str(installs):
        base = sys.executable if name == "torch" else _older_python()
        subprocess.run([base, "-m", "venv", home], check=True)
        for arguments in installs:
            pip = [interpreter, "-m", "pip", "install", "--quiet", "--no-compile"]
            subprocess.run([*pip, *arguments], check=True)
        stamp.write_text(str(installs))
    return interpreter


def settings(name: str) -> dict[str, str]:
    """The environment variables of a process in an environment."""
    own = {"TF_USE_LEGACY_KERAS": str(int(name == "legacy")), "TF_CPP_MIN_LOG_LEVEL": "2"}
    return {**os.environ, **own}


def ask(name: str, module: str, question: Any) -> Any:
    """Runs a module in an environment, with JSON as its argument and as its last line."""
    command = [python(name), "-m", module, json.dumps(question)]
    done = subprocess.run(command, cwd=ROOT, env=settings(name), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{module} failed in the {name} environment:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        python(name)
