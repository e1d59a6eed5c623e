"""The docs' Python examples and links."""

import re

import pytest

from semlink.settings import Settings
from tests.helpers.inputs import REPOSITORY_ROOT

PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "semlink/**/*.md", "examples/**/*.md")
    for page in REPOSITORY_ROOT.glob(pattern)
]


def run_python_example(page_name):
    """Run a page's Python code block, and return its global variables."""
    (code,) = re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs" / page_name).read_text(), re.DOTALL)
    variables = {}
    exec(code, variables)
    return variables


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_channel_example_computes_a_gradient():
    assert run_python_example("channel.md")["sent"].grad.any()


def test_python_example_prints_the_installed_components_label(capsys):
    run_python_example("python.md")
    assert capsys.readouterr().out.endswith("orange\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))
def test_relative_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


def test_every_setting_is_documented():
    page = (REPOSITORY_ROOT / "docs/operations.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in page] == ["exit_with_stdin"]
