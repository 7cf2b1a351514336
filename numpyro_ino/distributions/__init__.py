"""`InfiniteNO`, its conditioning and predictions, and latent operators."""

from numpyro_ino.distributions.conditioned import Conditioned
from numpyro_ino.distributions.infinite_no import InfiniteNO
from numpyro_ino.distributions.latent import sample_operator
from numpyro_ino.distributions.prediction import Prediction

__all__ = ["Conditioned", "InfiniteNO", "Prediction", "sample_operator"]
