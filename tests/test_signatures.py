"""Public names, arguments and defaults are promised for good: signatures.txt may only grow."""

import importlib
import inspect
from pathlib import Path

from cupyops.torch import nn

MODULES = ("cupyops", "cupyops.torch")
SUBMODULES = {"demo", "torch", "nn", "sentence_transformers"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def public_signatures():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}{signature(getattr(module, name))}"


def module_signatures():
    """Of each class in cupyops.torch.nn: its constructor, and the public methods that are not torch's."""
    for name in nn.__all__:
        kind = getattr(nn, name)
        yield f"{name}{signature(kind)}"
        for method, function in inspect.getmembers(kind, inspect.isfunction):
            if not method.startswith("_") and function.__module__.startswith("cupyops"):
                yield f"{name}.{method}{signature(function)}"


def test_signatures_are_as_promised():
    assert list(public_signatures()) == Path(__file__).with_name("signatures.txt").read_text().splitlines()


def test_the_modules_signatures_are_as_promised():
    promised = Path(__file__).parent / "modules/signatures.txt"
    assert list(module_signatures()) == promised.read_text().splitlines()
    assert [name for name in dir(nn) if not name.startswith("_")] == nn.__all__


def test_nothing_else_looks_public_and_all_is_documented():
    for module in map(importlib.import_module, MODULES):
        names = {name for name in vars(module) if not name.startswith("_")} - SUBMODULES
        assert names == set(module.__all__)
        assert all(getattr(module, name).__doc__ for name in names)
