"""The manual is true: its examples run, its links resolve, and it lists every public name."""

import doctest
import re

import cupy
import numpy as np
import pytest

import cupyops as ops
import cupysim
from tests.process import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """The page's Python blocks, each on its own line numbers."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page):
    if page.name == "simulator.md" and not cupysim.installed():
        pytest.skip("needs the simulator: run with --simulator")
    namespace = {}
    for example in examples(page):
        exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_the_api_page_has_every_public_name():
    code = " ".join(re.findall("`([^`\n]+)`", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    assert set(ops.__all__) - set(re.findall(r"\w+", code)) == set()


@pytest.mark.parametrize("name", [name for name in ops.__all__ if ">>>" in getattr(ops, name).__doc__])
def test_docstring_examples_print_what_they_say(name):
    scope = {"cupy": cupy, "np": np, "cupyops": ops}
    example = doctest.DocTestParser().get_doctest(getattr(ops, name).__doc__, scope, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed
