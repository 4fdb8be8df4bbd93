"""The manual's examples run, its links lead somewhere, and it names everything public."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest

import lightning_coll
from lightning_coll import callbacks, collectives, ranks
from tests.harness import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    found = [(page, code) for page in PAGES for code in pattern.findall(page.read_text())]
    return [pytest.param(code, id=page.stem) for page, code in found]


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_scripts_run(code):
    Path("example.py").write_text(code)
    result = run_command([sys.executable, "example.py"])
    assert result.returncode == 0, result.stdout
    if "state_digest" in code:
        digests = re.findall(r"\b[0-9a-f]{32}\b", result.stdout)
        assert len(digests) > 1 == len(set(digests))


@pytest.mark.parametrize("code", blocks("py"))
def test_fragments_compile_and_use_real_arguments(code):
    for call in ast.walk(ast.parse(code)):
        name = getattr(getattr(call, "func", None), "id", None)
        if name == "CollStrategy":
            assert {word.arg for word in call.keywords} <= set(
                inspect.signature(lightning_coll.CollStrategy).parameters
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_page_option_and_public_name_is_in_the_manual():
    readme, manual = PAGES[0].read_text(), "".join(page.read_text() for page in PAGES)
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    options = (ROOT / "docs/options.md").read_text()
    assert [
        name for name in inspect.signature(lightning_coll.CollStrategy).parameters if f"`{name}`" not in options
    ] == []
    names = [name for module in (lightning_coll, callbacks, collectives, ranks) for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []
