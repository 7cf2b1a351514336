"""Run by `test_lapack.py`: a process that sends itself Ctrl-C while compiled programs run."""

import asyncio
import gc
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest
import threadpoolctl
from problems import GRID, NEW, F, U, kernel

import numpyro_ino as ino
from numpyro_ino import linalg
from numpyro_ino.interrupts import interruptible
from numpyro_ino.linalg import default_backend
from numpyro_ino.linalg.lapack import routines

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
threadpoolctl.threadpool_limits(2, "blas")
linalg._WORTH_A_CALLBACK = 0  # which these small jobs are not
pools, prior = threadpoolctl.threadpool_info(), ino.InfiniteNO(kernel(), F, GRID, noise=0.1)


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def job():
    return prior.log_prob(U), prior.condition(U).predict(NEW).mean


# The package leaves the handler alone. Only then does asyncio put in its own, and cancel the task.
before, cancelled = job(), []
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


async def task():
    job()
    interrupt()
    try:
        await asyncio.sleep(30)
    except asyncio.CancelledError:
        cancelled.append(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        raise


with pytest.raises(KeyboardInterrupt):
    asyncio.run(task())
assert cancelled == [True]


# At any moment, which is often in XLA's code or JAX's.
def until_interrupted(delay):
    for _ in range(3):  # Python itself drops one that lands in a finalizer
        threading.Timer(delay, interrupt).start()
        start = time.monotonic()
        while time.monotonic() < start + 5:
            prior.log_prob(U)


for delay in np.linspace(0, 5e-3, 40):
    with pytest.raises(KeyboardInterrupt):
        until_interrupted(delay)

assert sys.gettrace() is None
np.testing.assert_array_equal(job()[1], before[1])
gc.collect()  # XLA may keep the frames of a callback that was interrupted
assert threadpoolctl.threadpool_info() == pools


# Inside a callback: the program stops there.
def raise_interrupt(_):
    raise KeyboardInterrupt


routines.factorise = raise_interrupt
root = jax.jit(default_backend().cholesky)
with pytest.raises(KeyboardInterrupt):
    interruptible(lambda: root(np.ones((1, 1, 1))).block_until_ready())()
