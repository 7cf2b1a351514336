"""Bands from a spread that was measured on only a few runs."""

import math

from scipy.special import ndtri, stdtrit


def for_few_examples(examples: float, runs: float) -> float:
    """The factor on a root mean square that makes its 90% band hold for a new run.

    Args:
        examples: How many deviations it was measured on.
        runs: How many runs made the mean that those deviate from.
    """
    student = stdtrit(max(examples - 1, 1), 0.95) / ndtri(0.95)
    return float(student * math.sqrt((runs + 1) / max(runs - 1, 1)))
