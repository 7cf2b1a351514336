import gc
import os
from collections import Counter
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from numpyro_ino import linalg

jax.config.update("jax_enable_x64", True)
# The tiny problems stand for large ones, and take their route. `test_lapack.py` tests the other.
linalg._WORTH_A_CALLBACK = 0
# The problems are tiny, so nearly all of a test's time would go into optimising its program.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version__.startswith("0.10."):  # whose older code generator takes half the time
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false " + os.getenv("XLA_FLAGS", "")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000, 20, 100)  # tracing makes many objects, and few cycles
matplotlib.use("Agg")
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

DATA = Path(os.environ.get("INO_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    """Without --slow, skip each slow test; or under `slow(after=k)`, all but its first k cases."""
    cases = Counter()
    for item in () if config.getoption("--slow") else items:
        if marker := item.get_closest_marker("slow"):
            cases[item.function] += 1
            if cases[item.function] > marker.kwargs.get("after", 0):
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def real_data():
    """Load a benchmark set from the folder `INO_DATA`, or skip the test."""

    def load(name):
        path = DATA / f"{name}.npz"
        if not path.exists():
            pytest.skip(f"{path.name} is absent; set INO_DATA to its folder")
        with np.load(path) as arrays:
            return arrays["x"], arrays["y"]

    return load
