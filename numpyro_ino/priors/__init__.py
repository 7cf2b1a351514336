"""Ready-made priors over operators, for your own model. `fit` chooses among these.

Call one inside a model. It samples its hyperparameters and the noise, and returns the `InfiniteNO`.
No prior has units: lengths are shares of the domain, and each input channel counts relative to its
root mean square. They suit centred data, as `Standardisation` gives.

Each takes the inputs, the outputs' grid, and the keywords in `Options`. The function of the same
name with `_kernel` samples and returns the kernel alone.

Examples:
    >>> import numpyro, numpyro_ino as ino
    >>> def model(f, u, grid):
    ...     numpyro.sample("u", ino.priors.stationary(f, grid, scale=u.std()), obs=u)
"""

from numpyro_ino.priors.for_measurements import (
    filter,
    filter_kernel,
    integral,
    integral_kernel,
    linear,
    linear_kernel,
    pooled,
    pooled_kernel,
    residual,
    residual_kernel,
)
from numpyro_ino.priors.for_signals import (
    causal,
    causal_filter,
    causal_filter_kernel,
    causal_kernel,
)
from numpyro_ino.priors.for_simulations import (
    deep,
    deep_kernel,
    graph,
    graph_kernel,
    local,
    local_kernel,
    position,
    position_kernel,
    remainder,
    remainder_kernel,
    stationary,
    stationary_kernel,
)
from numpyro_ino.priors.for_whole_inputs import (
    metric,
    metric_by_channel,
    metric_by_channel_kernel,
    metric_kernel,
)
from numpyro_ino.priors.models import model
from numpyro_ino.priors.operators import from_kernel
from numpyro_ino.priors.setting import Options

__all__ = [
    "Options",
    "causal",
    "causal_filter",
    "causal_filter_kernel",
    "causal_kernel",
    "deep",
    "deep_kernel",
    "filter",
    "filter_kernel",
    "from_kernel",
    "graph",
    "graph_kernel",
    "integral",
    "integral_kernel",
    "linear",
    "linear_kernel",
    "local",
    "local_kernel",
    "metric",
    "metric_by_channel",
    "metric_by_channel_kernel",
    "metric_kernel",
    "model",
    "pooled",
    "pooled_kernel",
    "position",
    "position_kernel",
    "remainder",
    "remainder_kernel",
    "residual",
    "residual_kernel",
    "stationary",
    "stationary_kernel",
]
