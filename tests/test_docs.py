"""The manual is true: its examples run, its links resolve, and it lists every public name."""

import doctest
import inspect
import re

import cupy
import numpy as np
import pytest
import torch

import cupyops as ops
import cupyops.torch as layer
import cupysim
from cupyops.torch._interop.docs import with_shared_docs
from tests.process import ROOT
from tests.torch_layer.tensors import DEVICE

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name) for module in (ops, layer) for name in module.__all__
}
WITHOUT_A_PAPER = (
    "cosine_embedding_loss",
    "cosine_similarity",
    "kmeans",
    "positive_rank",
    "topk_similarity",
    "value_and_grad",
)
WITH_A_PAPER = ("_loss", "cross_entropy", "maxsim", "splade_pool", "sinkhorn_center", "_norm", "adamw_update")


def examples(page):
    """The page's Python blocks, each on its own line numbers."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.mark.extended
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page):
    if page.name == "simulator.md" and not cupysim.installed():
        pytest.skip("needs the simulator: run with --simulator")
    namespace = {}
    for example in examples(page):
        exec(compile(example, page, "exec"), namespace)


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall("^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_api_page_has_every_public_name():
    code = " ".join(re.findall("`([^`\n]+)`", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    assert set(ops.__all__) - set(re.findall(r"\w+", code)) == set()


@pytest.mark.parametrize("name", [name for name in PUBLIC if name.endswith(WITH_A_PAPER + WITHOUT_A_PAPER)])
def test_docstrings_are_complete(name):
    function = PUBLIC[name]
    text = inspect.getdoc(function)
    assert re.findall(r"^(\w+):$", text, re.MULTILINE) == ["Args", "Returns", "Example"]

    _, args, returns, rest = re.split(r"^\w+:$", text, flags=re.MULTILINE)
    described = ", ".join(re.findall(r"^    (\w+(?:, \w+)*): \S", args, re.MULTILINE)).split(", ")
    assert sorted(described) == sorted(inspect.signature(function).parameters)
    assert returns.strip()

    example, _, paper = rest.partition("\n\n")
    steps = doctest.DocTestParser().get_examples(example)
    assert any(f"{name}(" in step.source for step in steps) and steps[-1].want
    assert bool(re.search(r'\w\.?, "[^"]+", \d{4}\.$', paper)) != name.endswith(WITHOUT_A_PAPER)


def run_docstring(documented, **scope):
    # The examples are written for a GPU. On the simulator, CPU tensors stand in.
    text = documented.__doc__.replace('device="cuda"', f'device="{DEVICE}"')
    failed, attempted = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, scope, documented.__name__, None, 0)
    )
    assert attempted and not failed


@pytest.mark.extended
@pytest.mark.parametrize("name", [name for name, function in PUBLIC.items() if ">>>" in function.__doc__])
def test_docstring_examples_print_what_they_say(name):
    run_docstring(PUBLIC[name], cupy=cupy, np=np, torch=torch, cupyops=ops)


def test_sharing_docs_leaves_a_function_without_any_as_it_is():
    """As all are under python -OO."""

    def byol_loss():
        pass

    assert with_shared_docs(byol_loss) is byol_loss and byol_loss.__doc__ is None
