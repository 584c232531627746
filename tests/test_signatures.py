"""Public names, arguments and defaults are promised for good: signatures.txt may only grow."""

import importlib
import inspect
from pathlib import Path

MODULES = ("cupyops", "cupyops.torch")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def public_signatures():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}{signature(getattr(module, name))}"


def test_signatures_are_as_promised():
    assert list(public_signatures()) == Path(__file__).with_name("signatures.txt").read_text().splitlines()


def test_nothing_else_looks_public_and_all_is_documented():
    for module in map(importlib.import_module, MODULES):
        names = {name for name in vars(module) if not name.startswith("_")} - {"torch", "demo"}
        assert names == set(module.__all__)
        assert all(getattr(module, name).__doc__ for name in names)
