"""That a job reuses freed memory, and gives it back when it ends."""

import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap no other test has shaped.
SCRIPT = """
import resource
from numpyro_ino.allocator import reusing_memory

def faults():
    bytearray(50_000_000)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(50_000_000)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with reusing_memory():
    with reusing_memory():
        pass
    print(faults())
print(faults())
"""
NAME, VERSION = platform.libc_ver()


@pytest.mark.skipif(NAME != "glibc" or int(VERSION.split(".")[1]) < 35, reason="needs glibc 2.35")
def test_a_large_block_is_reused_until_the_outermost_job_ends():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    during, after = map(int, result.stdout.split())
    assert during < 10 < after
