import pytest


def slow(*cases):
    """Cases of a parametrized test that `make test` leaves to `make test-all`."""
    return [pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=pytest.mark.slow) for case in cases]


def seeds(every, quick):
    """`make test` runs only the quick ones."""
    return [*quick, *slow(*(seed for seed in every if seed not in quick))]
