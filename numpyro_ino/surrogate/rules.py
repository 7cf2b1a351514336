"""Every number by which `fit` decides, with its reason.

Work is a count of floating-point operations, of which two cores do about 2e10 a second. On an
accelerator it is divided by `device.relative_speed`. Sizes follow from such counts, never from the
clock, so that a seed fixes the result. Errors are held-out ones, over the outputs' spread.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    # The budget for all proposals. One is tried if what is left covers its search, which takes as
    # long as so many densities, and conditioning on all the data.
    budget: float = 2.5e13
    search_densities: int = 450
    # A thorough fit has so many times that budget, and spends as many times more on the step.
    thorough: int = 4
    # The work of one density at the last mode. A few functions tell a prior on the dense solver
    # little, so that gets more.
    mode_work: float = 8e9
    dense_mode_work: float = 8e11
    # The search for a mode starts from up to so many points: fewer, if its density is slow.
    most_starts: int = 4
    # Each further prior first has a trial, on a part of the data: so many steps for each
    # hyperparameter, from one start.
    trial_steps: float = 1.5
    # Proposals on the inducing solver are judged with so many points.
    screening_points: int = 800
    # Spectral factors keep every frequency, unless they would take more bytes than this.
    largest_factor: float = 3.2e9
    # Proposals are built side by side if such factors would take at most so many.
    largest_in_parallel: float = 5e8

    # The one test: two errors differ if a paired test puts them so many standard errors apart. It
    # asks for no least share, as noise can hide a large gain in a small one. A laxer test gives
    # ties to the later, slower proposals, and gains nothing: those are averaged in.
    standard_errors: float = 2.0

    # Below these errors, a residual or an average has nothing to explain; and a slow proposal
    # has little to win over the noise's floor.
    explained: float = 0.05
    solved: float = 3e-4
    # Only the metric can err by less than this, a hundredth of the other priors' floor.
    exact: float = 1e-6
    # A slow proposal is made only if its quick relative erred at most so many times the best.
    reach: float = 2.0
    # A prior is averaged in only if it erred at most so many times the best. One that is poorer can
    # seem to cancel the best one's errors on a few functions, but on new ones it adds its own.
    close: float = 1.1
    most_averaged: int = 3
    # Priors whose errors correlate more than this are one and the same for an average.
    same: float = 0.995
    # Finishing a trial's search gains less than this factor. So do tuning, and averaging the step's
    # operators. So each is tried only within it of the best.
    modest_gain: float = 1.25
    # The step's errors show their trend after so many rounds. Where the outputs differ from the
    # inputs by less than this share of their spread, a local prior may still beat it.
    fewest_rounds: int = 4
    slow_change: float = 0.5
    # A prior can learn only those errors that the step's operators share: they must correlate so.
    shared_errors: float = 0.8
    # A logarithm with a smaller standard deviation than this is nearly linear in the outputs.
    least_log_spread: float = 0.1

    # A causal filter has at least so many lags, and with feedback reads as many outputs. It has at
    # most so many weights. Lags are enough if more would gain less than this factor. If they span
    # less than so many memories, they are made so many times more.
    fewest_lags: int = 16
    most_filter_weights: int = 1024
    enough_lags: float = 1.01
    memories: float = 2.0
    more_lags: int = 4

    # Fewer runs than these cannot tell a symmetry from luck, or tune ten numbers.
    fewest_for_symmetry: int = 10
    fewest_for_tuning: int = 50
    # With fewer output values for each weight, a metric or a step fits them by luck.
    values_per_parameter: int = 4
    # Each output channel is given a metric of its own only if that takes at most so many weights.
    most_weights: int = 300


RULES = Rules()
