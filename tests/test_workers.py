"""Work that is shared among threads gives what it would in turn, and stops when it is told to."""

import sys
import threading
from concurrent.futures import CancelledError

import jax
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numpyro_ino as ino
from numpyro_ino import workers
from numpyro_ino.surrogate import moves
from numpyro_ino.surrogate.budget import Budget, HopelessError, OverBudgetError
from numpyro_ino.surrogate.lookahead import Tab


def test_tasks_keep_their_order_and_the_precision_and_leave_no_setting_behind():
    before = sys.getswitchinterval()
    with jax.enable_x64(False):
        results = list(workers.in_parallel(lambda k: (k, jax.enable_x64.value), range(5), 3))
    assert results == [(k, False) for k in range(5)]
    assert sys.getswitchinterval() == before


def test_an_error_stops_the_tasks_and_those_that_they_started():
    started, futures = threading.Event(), []

    def endless():
        started.set()
        while True:
            workers.raise_if_stopped()

    def outer():
        with workers.Workers(1) as inner:
            inner.submit(endless).result()

    def interrupted():
        with workers.Workers(1) as pool:
            futures.append(pool.submit(outer))
            started.wait()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert isinstance(futures[0].exception(), CancelledError)
    workers.raise_if_stopped()  # the caller goes on


amounts = st.floats(0, 5)


@given(st.lists(st.tuples(amounts, amounts, amounts), max_size=5), st.integers(0, 5), amounts)
def test_a_tab_ends_as_the_real_budget_would_whenever_it_is_settled(entries, turn, rival):
    def outcome(ahead):
        budget = Budget(8, rival)
        account = Tab(np.inf) if ahead else budget
        try:
            for number, (work, reserve, error) in enumerate([*entries, (0, 0, -1)]):
                if ahead and number == min(turn, len(entries)):
                    account.settle(budget)
                account.spend(work, reserve)
                account.promise(error, f"entry {number}")
        except (OverBudgetError, HopelessError) as error:
            return budget, repr(error)
        return budget, None

    assert outcome(True) == outcome(False)


def test_a_fit_is_the_same_whether_or_not_it_works_ahead(monkeypatch):
    f, u, grid = ino.datasets.burgers(16, points=8)
    fits = []
    for count in (2, 1):
        monkeypatch.setattr(moves, "lanes", lambda count=count: count)
        fits.append(ino.fit(f[:12], u[:12], grid, effort="quick", progress=False))
    assert fits[0].decisions["error"].count() > 1
    pandas.testing.assert_frame_equal(*(x.decisions for x in fits))
    np.testing.assert_allclose(*(x.predict(f[12:]).std for x in fits), rtol=1e-9)
