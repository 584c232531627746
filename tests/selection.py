"""Which cases of a cross run when. `make test` has the usual ones, and CI adds the `essential` ones."""

import itertools

import pytest

ESSENTIAL = pytest.mark.full, pytest.mark.essential
INDUCTOR = pytest.param("inductor", marks=ESSENTIAL)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def essential(test):
    return pytest.mark.full(pytest.mark.essential(test))


def cross(*axes, usual=(), essential=()):
    """Parameters for the product of the axes. `usual` are cases, and `essential` axes of a smaller cross."""
    always = list(itertools.product(*essential))
    return [
        pytest.param(
            *case,
            id="-".join(str(getattr(x, "__name__", x)) for x in case),
            marks=() if case in usual else ESSENTIAL if case in always else pytest.mark.full,
        )
        for case in itertools.product(*axes)
    ]
