"""Every Python snippet of the manual runs, and every link leads somewhere."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, keras_3_only

pytestmark = keras_3_only

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def pages(found):
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def run_snippets(page, folder):
    """Returns the names that they define."""
    script = Path(folder, "snippets.py")  # A real file, in which AutoGraph finds the source.
    script.write_text("\n".join(SNIPPET.findall(page.read_text())))
    exec(compile(script.read_text(), script, "exec"), names := {"__name__": "snippets"})
    return names


@pytest.mark.medium
@pages([page for page in PAGES if SNIPPET.search(page.read_text())])
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/addons", tmp_path / "checkpoints")
    monkeypatch.chdir(tmp_path)
    run_snippets(page, tmp_path)


@pages(PAGES)
def test_links_and_benchmark_tables(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    assert not re.findall(r"benchmark: (\w+) -->\n<!-- end", text), "Run `make benchmark`."
