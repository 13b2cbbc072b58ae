"""The check that every test runs somewhere."""

import os

from tests.nowhere import never_run
from tests.support import run_python

TESTS = """
import os, pytest

@pytest.mark.parametrize("case", "ab")
def test_in_one(case):
    if (case, os.environ["PLACE"]) != ("a", "here"):
        pytest.skip()

@pytest.mark.skip
def test_in_none(): ...

@pytest.mark.skip
def test_session(): ...
"""


def test_it_names_a_test_that_every_environment_skips(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    for place in ("here", "there"):
        more = {"PLACE": place, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        run_python("-m", "pytest", f"--junitxml={place}", cwd=tmp_path, env=os.environ | more)
    assert never_run([tmp_path / "here", tmp_path / "there"]) == ["test_some.test_in_none"]
    assert len(never_run([tmp_path / "there"])) == 2
