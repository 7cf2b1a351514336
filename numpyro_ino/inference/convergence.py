"""Whether chains have converged, by the diagnostics that `arviz.summary` shows."""

import numpy as np
import xarray

LARGEST_R_HAT, FEWEST_EFFECTIVE_DRAWS, MOST_DIVERGENT = 1.02, 100, 0.005
# ArviZ needs four draws in each half of a single chain.
_SHORTEST_CHAIN = 8


def poor_mixing(positions: np.ndarray, values: dict[str, np.ndarray]) -> str | None:
    """What is wrong with chains of these `values`, each `(chains, draws, ...)`, if anything."""
    if positions.shape[1] < _SHORTEST_CHAIN:
        return "they are too short to judge"
    if not np.ptp(positions, axis=1).any(-1).all():
        return "a chain never moved"
    high, low = {}, {}
    for name, (r_hat, effective) in _diagnostics(values).items():
        if not r_hat <= LARGEST_R_HAT:
            high[f"{name} ({r_hat:.3f})"] = -r_hat
        if not effective >= FEWEST_EFFECTIVE_DRAWS:
            low[f"{name} ({np.floor(effective):.0f})"] = effective
    faults = {
        f"R-hat is above {LARGEST_R_HAT}": high,
        f"there are fewer than {FEWEST_EFFECTIVE_DRAWS} effective draws": low,
    }
    return ", and ".join(f"{fault} for {_worst(x)}" for fault, x in faults.items() if x) or None


def _diagnostics(values: dict[str, np.ndarray]) -> dict[str, tuple[float, float]]:
    """Each site's largest R-hat and least bulk ESS, over its values that are finite and vary."""
    import arviz

    def dataset(arrays: dict[str, np.ndarray]) -> xarray.Dataset:
        return xarray.Dataset({k: (("chain", "draw", f"{k}_value"), x) for k, x in arrays.items()})

    judged = {}
    for name, x in values.items():
        x = np.asarray(x, float).reshape(*x.shape[:2], -1)
        if (kept := np.isfinite(x).all((0, 1)) & (x != x[0, 0]).any((0, 1))).any():
            judged[name] = x[..., kept]
    if not judged:
        return {}
    several = {
        name: x if len(x) > 1 else x[0, x.shape[1] % 2 :].reshape(2, -1, x.shape[-1])
        for name, x in judged.items()
    }
    with np.errstate(all="ignore"):
        r_hats, effective = arviz.rhat(dataset(several)), arviz.ess(dataset(judged), method="bulk")
    return {name: (r_hats[name].values.max(), effective[name].values.min()) for name in judged}


def _worst(figures: dict[str, float], most: int = 5) -> str:
    rest = f" and {len(figures) - most} more" * (len(figures) > most)
    return ", ".join(sorted(figures, key=figures.__getitem__)[:most]) + rest
