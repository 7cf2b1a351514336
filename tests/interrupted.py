"""Run by `test_lapack.py`: a process that sends itself Ctrl-C while compiled programs run."""

import signal
import threading
import time

import jax
import numpy as np
import pytest
import threadpoolctl

from numpyro_ino.linalg import default_backend
from numpyro_ino.linalg.lapack import routines

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
threadpoolctl.threadpool_limits(2, "blas")
pools, factorise, actions = threadpoolctl.threadpool_info(), routines.factorise, []


def act_and_factorise(matrices):
    if actions:
        actions.pop()()
    factorise(matrices)


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@jax.jit
def roots(matrices, count):
    return jax.lax.fori_loop(0, count, lambda _, x: default_backend().cholesky(x), matrices)


def wait_for_interrupt():
    roots(MATRICES, 200).block_until_ready()
    time.sleep(30)


routines.factorise, MATRICES = act_and_factorise, np.full((1, 1, 1), 16, np.float32)

# Inside a callback, and twice over: the program stops there.
for _ in range(2):
    actions[:] = [pytest.fail, lambda: (interrupt(), interrupt())]
    with pytest.raises(KeyboardInterrupt) as caught:
        roots(MATRICES, 200).block_until_ready()
    assert caught.value.__context__ is None
    assert actions == [pytest.fail]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as Jupyter does for each cell

# At any moment, which is often in XLA's code or JAX's.
for delay in np.linspace(0, 2e-3, 40):
    actions[:] = [threading.Timer(delay, interrupt).start]
    with pytest.raises(KeyboardInterrupt):
        wait_for_interrupt()

assert threadpoolctl.threadpool_info() == pools
assert roots(MATRICES, 2).item() == 2

# A program's own handler stays in charge.
received = []
signal.signal(signal.SIGINT, lambda number, _: received.append(number))
actions[:] = [interrupt]
assert roots(MATRICES, 2).item() == 2
assert received == [signal.SIGINT]
