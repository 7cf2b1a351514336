"""The memory that is there: it sizes tiles, and a job too large is refused before it allocates."""

import math
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from numpyro_ino.device import default_device, on_cpu

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """Bytes on the default device."""
    statistics = default_device().memory_stats() or {}
    if not on_cpu() and "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    return host_limit()


def host_limit() -> int:
    """Bytes of main memory: the least of the machine's, a container's and `ulimit`'s."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(max(limit - taken, 0))
    return min(limits)


@cache
def _cgroup_limits() -> list[int]:
    """A container's cap is at the root of the control groups, and a scheduler's further down."""
    groups, limits = [Path()], []
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers:
                own = Path(name.lstrip("/"))
                groups += [own, *own.parents]
    for group in groups:
        for path in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((_CGROUPS / path).read_text()))
    return limits


def at_once(preferred: int, bytes_each: int) -> int:
    """How many items to hold at a time: `preferred`, or as many as fit in an eighth of memory."""
    return max(1, min(preferred, memory_limit() // (8 * bytes_each)))


def kept_bytes() -> int:
    """The most memory to spend on keeping what could be packed, or computed again."""
    return at_once(2**30, 1)


def split_evenly(count: int, most: int) -> tuple[int, int]:
    """How many tiles, and of what size, hold `count` items with the least padding."""
    tiles = math.ceil(count / max(most, 1))
    return tiles, math.ceil(count / tiles)


class TooLargeError(MemoryError, ValueError):
    """A job that would not fit in memory."""


def require_memory(size: float, job: str, way_out: str) -> None:
    """Refuse `job` unless `size` bytes fit."""
    if size > 2**26 and size > (limit := 0.9 * memory_limit()):
        raise TooLargeError(
            f"{job} needs about {size / 1e9:,.1f} GB of memory, and there are {limit / 1e9:,.1f} "
            f"GB. {way_out}"
        )


def require_memory_for_draws(count: int, shape: tuple[int, ...]) -> None:
    """Refuse `count` draws of this shape unless they fit, with their temporary copies."""
    values = math.prod(map(int, shape))
    require_memory(
        32 * int(count) * values,
        f"Drawing {count:,} samples of {values:,} values",
        "Ask for fewer at a time.",
    )
