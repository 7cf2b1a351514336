"""That a job reuses freed memory, and gives it back when it ends."""

import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap no other test has shaped.
SCRIPT = """
import resource, sys
from numpyro_ino import allocator
from numpyro_ino.allocator import reusing_memory

allocator.host_limit = lambda: int(sys.argv[1]) * 2**30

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
pytestmark = pytest.mark.skipif(
    NAME != "glibc" or int(VERSION.split(".")[1]) < 35, reason="needs glibc 2.35"
)


def page_faults(gigabytes):
    command = [sys.executable, "-c", SCRIPT, str(gigabytes)]
    return map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())


def test_a_large_block_is_reused_until_the_outermost_job_ends():
    during, after = page_faults(gigabytes=16)
    assert during < 10 < after


def test_where_memory_is_short_that_block_is_given_back_at_once():
    during, _ = page_faults(gigabytes=1)
    assert during > 10
