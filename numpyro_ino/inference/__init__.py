"""Inference: a warm start for NUTS, `fit`, and the `Posterior` that both lead to."""

from numpyro_ino.inference.fit import fit
from numpyro_ino.inference.nuts import warm_nuts
from numpyro_ino.inference.posterior import Posterior, load

__all__ = ["Posterior", "fit", "load", "warm_nuts"]
