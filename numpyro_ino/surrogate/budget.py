"""Every constant that decides how much work `fit` does, with its reason.

Work is a count of floating-point operations, of which two cores do about 2e10 a second. On an
accelerator it is divided by `device.relative_speed`. Sizes follow from such counts, never from the
clock, so that a seed fixes the result.

How many draws predict is a matter for every `Posterior`, and is in `inference/thinning.py`.
"""

import math
from dataclasses import dataclass, replace

# The likelihoods

# One log density while searching and sampling, which take thousands: about a minute in all.
SAMPLING_WORK = 7e8
# One log density while converging on the last mode, which takes a few dozen.
MODE_WORK = 8e9
# Where even the fewest functions take this many times that work, Laplace stands in for NUTS.
TOO_SLOW_FOR_NUTS = 4
# A few functions tell a non-stationary prior little, so the dense solver's last mode takes all the
# data up to this work.
DENSE_MODE_WORK = 8e11
# Whatever the work, fewer functions than these do not pin the hyperparameters down.
FEWEST_FUNCTIONS, FEWEST_FUNCTIONS_IF_DENSE = 32, 4
# The likelihood leaves out the frequencies that together hold this share of the outputs' energy.
# They are many and next to empty, and would set the noise far below the model's real misfit.
NEGLIGIBLE_ENERGY = 1e-4
# k gaps cost each gradient a k × k factorisation. With more than these they are imputed instead, in
# so many rounds of drawing them and searching again.
MOST_EXACT_GAPS, IMPUTATION_ROUNDS = 300, 3
# The layered prior's likelihood evaluates this many entries, and counts this share of the values:
# close neighbours say more about the outputs' smoothness than about the operator.
LAYERED_ENTRIES, LAYERED_SHARE = 2**22, 0.3

# A global prior on a mesh of more nodes keeps few eigenpairs, which keeps NUTS affordable.
MOST_EIGENPAIRS = 250

# Conditioning

# It keeps every frequency, unless their factors take more bytes than a laptop can spare.
# It then leaves out the least of these shares of the outputs' energy that is enough.
LARGEST_FACTOR = 3.2e9
ENERGY_TO_LEAVE_OUT: tuple[float, ...] = (1e-12, 1e-10, 1e-8, 1e-6)
# Symmetries make the factors larger, and may be worth these shares. Held-out errors then decide.
ENERGY_FOR_SYMMETRY = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3)
# With more gaps than this, their own factorisation is slower than the inducing solver.
MOST_CONDITIONED_GAPS = 6000
# Inducing points cost their square for each value. Data with many values still gain from more.
INDUCING_POINTS, MORE_INDUCING_POINTS, MANY_VALUES = 2000, 3000, 16_000
# Past this work they become fewer again, down to so many.
MOST_INDUCING_WORK, FEWEST_INDUCING_POINTS = 1.5e13, 1000
# The values in the inducing solver's likelihood, which match the sampling and the mode's work.
INDUCING_SUBSET, INDUCING_MODE_SUBSET = 700, 1500

# The search for modes

# A few steps of L-BFGS tell the starts apart, and this many more rank the candidates.
FIRST_STEPS, SEARCH_STEPS = 20, 60
# Adam trains a prior's many `numpyro.param` values. This costs about a quarter of what NUTS does.
ADAM_STEPS = 500
# Held-out error sets a local prior's hidden layer in so many steps of Adam. Each predicts some
# values from others, of different functions.
TUNING_STEPS, TUNING_SEEN, TUNING_HIDDEN = 50, 1000, 600
# The layer has about ten hyperparameters. With under five functions for each, the error that it was
# tuned on flatters it against the other priors, and narrows the bands.
FEWEST_FOR_TUNING = 50
# It must cut the error to this share, as a layer that is held has no posterior.
TUNING_MARGIN = 0.98
# It has cut the error by about a tenth, so a prior that is this many times behind is not tuned.
TUNING_GAIN = 1.25
# This many functions give the inputs' spectrum, which only sets a hyperparameter's unit.
FUNCTIONS_FOR_POWER = 200

# Selection

# The inducing solver is first scored with fewer points, and with more only where that could matter:
# they have cut the error by up to 1.6 times, and this factor leaves room above that.
SCREENING_POINTS, SCREENING_GAIN = 800, 2
# No more candidates than this are averaged, as each costs a prediction.
MOST_AVERAGED = 3
# Only those within this factor of the best are averaged with it. A poorer one can seem to cancel
# the best one's errors on a few functions, but on new ones it adds its own.
CLOSE = 1.1
# Held-out errors within this factor are as good as each other, and the larger average is then the
# safer one: it rests less on the luck of a few functions.
AS_GOOD = 1.01
# A difference between two predictors' errors on the same functions is luck, unless it is this many
# times its standard error.
STANDARD_ERRORS = 2
# Errors below this come from a simulator, where the functions tell candidates apart.
AVERAGING_NEEDLESS_BELOW = 0.05
# Candidates whose errors correlate more than this are one and the same for an average.
SAME_ERRORS = 0.995
# The mean follows the inputs only if that takes no more slopes than this: each is a hyperparameter.
MOST_SLOPES = 9

# The logarithm

# Where it has a smaller standard deviation than this, it is nearly linear in the outputs.
LEAST_LOG_SPREAD = 0.1
# It must cut the held-out error to this share, as another prior must.
LOG_MARGIN = 0.98

# Symmetries

# Fewer functions than these cannot tell a symmetry from luck.
FEWEST_FOR_SYMMETRY = 10
# So many runs' images are predicted, so many at a time. A symmetry is dropped at once if the first
# of them err this many times as much as held-out runs do.
IMAGES_TESTED, IMAGES_AT_ONCE, HOPELESS_IMAGES = 120, 20, 2
# Images that err more than held-out runs by this many standard errors contradict it. Held-out
# errors are not independent, so this is more than `STANDARD_ERRORS`.
CONTRADICTION = 3
# With symmetries a candidate may take this many times its `most_work`.
WORK_FOR_SYMMETRY = 2

# Stages

# Each takes as long as a whole fit of the local prior. So one is tried only where much is left, on
# enough functions to judge it by, within this work; and it must cut the error to this share.
MOST_STAGES, STAGES_NEEDLESS_BELOW, FEWEST_FOR_STAGES = 3, 0.05, 40
MOST_STAGE_WORK, STAGE_MARGIN = 2e12, 0.95
# It is judged on one of so many folds at a time, until this many functions have been unseen.
FOLDS, ENOUGH_UNSEEN = 4, 100
# Half of them will do, if the stage has by then won by this many standard errors.
PLAIN_ERRORS = 4
# That takes a minute, so it is spared a stage whose own held-out error is this many times as large.
STAGE_WORTH_JUDGING = 1.1
# So many standard errors are enough: a needless stage only repeats the prediction before it.
STAGE_ERRORS = 1
# Each stage gains less than the one before, so only one that cuts the error to this is followed.
STAGE_WORTH_FOLLOWING = 0.8

# Finite operators, for effort="thorough"

# One for each of so many folds. Depth pays more than width for the same time.
NETWORKS, NETWORK_WIDTH, NETWORK_DEPTH = 5, 24, 6
# A step takes up to so many functions, or fewer if they have more than so many points in all.
NETWORK_BATCH, NETWORK_BATCH_POINTS = 10, 2048
# Each trains for so many epochs, or until it has passed so many points: 10 µs each, on one core.
NETWORK_EPOCHS, NETWORK_POINTS = 600, 16_000_000
# They get no corrector if they err this many times as much as the infinite operators alone.
CORRECTOR_GAIN = 2


@dataclass(frozen=True)
class Limits:
    """How hard one candidate is tried, and when it is skipped unless it is asked for by name.

    Attributes:
        starts: Of the search for its mode.
        most_work: Of conditioning on all the data.
        most_points: Of the outputs' domain.
        most_pair_size: Of its covariance, for one pair of functions.
        needless_below: A held-out error of the leading candidate, below which it cannot pay off.
        margin: The share of that error to which it must cut it, to take the lead.
        stand_in: A cheaper candidate, whose error says whether this one can be worth minutes.
        hopeless: It is not, if that one errs this many times as much as the best.
    """

    starts: int = 1
    most_work: float = math.inf
    most_points: float = math.inf
    most_pair_size: float = math.inf
    needless_below: float = 0.0
    margin: float = 0.98
    stand_in: str | None = None
    hopeless: float = 1.5


# A Kronecker gradient on 1,100 points takes 0.3 s.
_KRONECKER = Limits(
    starts=2, most_work=3e11, most_points=1100, needless_below=0.05, stand_in="filter"
)
LIMITS = {
    # Nothing is known of a user's prior, and the starts may show a rival optimum.
    "custom": Limits(starts=4),
    # It is cheap, and every other candidate is measured against it.
    "stationary": Limits(starts=3),
    # It costs as much again, and seldom wins.
    "position": Limits(most_work=3e11),
    # Where it wins it wins by much, so it may take minutes. An error within a few times the
    # noise's floor leaves it little to win.
    "local": Limits(most_work=1e13, most_pair_size=2**27, needless_below=3e-4),
    # These two run only when they are named: a second stage gains more in the same time.
    "layered": Limits(),
    "deep": Limits(),
    # The rest are for outputs that their inputs do not determine. A smaller error than this leaves
    # a residual nothing to explain.
    # These three need no margin: where much is unexplained, no prior can cut the error by much.
    "residual": Limits(most_work=3e11, needless_below=0.05, margin=1),
    "filter": Limits(most_work=3e11, needless_below=0.05, margin=1),
    "linear": replace(_KRONECKER, margin=1),
    "pooled": _KRONECKER,
    "integral": Limits(starts=2),
    "interpolating": Limits(starts=3),
    "graph": Limits(most_work=1e13, needless_below=3e-4),
}
# It sees directions, and has been three times as accurate as the graph prior, which does not.
LOCAL_ON_MESH = Limits(most_work=2e13, needless_below=3e-4, stand_in="graph", hopeless=5)
# It is the only prior on a mesh for linear simulators, so a small error does not rule it out.
LINEAR_ON_MESH = replace(LIMITS["linear"], needless_below=1e-3)
