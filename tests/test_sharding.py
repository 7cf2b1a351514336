"""The spectral solver on several devices and processes, and under a memory cap."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("sharded.py")


def run_together(*argument_lists):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, SCRIPT, *a], **options) for a in argument_lists]
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), [out[1] for out in outputs]
    return [json.loads(out[0].splitlines()[-1]) for out in outputs]


@pytest.mark.slow
def test_three_devices_agree_with_one():
    (result,) = run_together([])
    assert result["devices"] == 3
    assert result["error"] < 1e-9
    assert max(result["share"], result["kept"]) < 1.25 / 3
    assert result["peak"] < 1


@pytest.mark.slow
def test_two_processes_agree_with_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for result in run_together([address, "0"], [address, "1"]):
        assert result["devices"] == 2
        assert result["error"] < 1e-9
        assert max(result["share"], result["kept"]) < 1.25 / 2


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_a_job_past_a_memory_cap_is_refused():
    script = """
import resource, jax, numpy as np, psutil, numpyro_ino as ino
jax.config.update("jax_enable_x64", True)
jax.numpy.ones(1).block_until_ready()
cap = psutil.Process().memory_info().vms + 2 * 10**9
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
ino.InfiniteNO(ino.MaternConv(1.0, 1.5), np.ones((1000, 1024)), ino.Grid(1024))
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "1000 functions of 1024 points needs about" in errors
    assert "band=" in errors
