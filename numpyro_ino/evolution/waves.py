"""A first guess at how fast waves travel, which descent cannot find once they are out of phase."""

import numpy as np

# The phases of the lowest frequency that are tried, the smallest first.
_PHASES = np.linspace(0, np.pi, 400)[:, None].repeat(2, 1).ravel() * np.resize([1, -1], 800)


def transport(before: np.ndarray, after: np.ndarray, axis: int) -> np.ndarray:
    """The matrix A between the channels for which exp(i k A) best explains waves along an `axis`.

    Here k counts waves round that periodic axis. The lowest gives A's form, and all give its size.

    Args:
        before, after: States `(n, *shape, channels)`.
    """
    others = tuple(k for k in range(1, before.ndim - 1) if k != axis + 1)
    before, after = (
        np.fft.rfft((x - x.mean(0)).mean(others), axis=1)[:, 1:] for x in (before, after)
    )
    none = np.zeros((before.shape[-1],) * 2)
    if not before.size:
        return none
    growth, shapes = np.linalg.eig(np.linalg.lstsq(before[:, 0], after[:, 0])[0].T)
    speeds = np.angle(growth)
    if not speeds.any() or np.linalg.cond(shapes) > 1e3:
        return none
    speeds /= np.abs(speeds).max()
    before, after = (x @ np.linalg.inv(shapes).T for x in (before, after))
    together, power = np.sum(after * before.conj(), 0), np.sum(np.abs(before) ** 2, 0)
    phases = _PHASES[:, None, None] * np.arange(1, len(power) + 1)[:, None] * speeds
    # Each wave may also decay, so only its phase must fit.
    agreement = np.maximum((together * np.exp(-1j * phases)).real, 0)
    explained = np.sum(agreement**2 / np.maximum(power, 1e-300), (1, 2))
    return _PHASES[explained.argmax()] * (shapes * speeds @ np.linalg.inv(shapes)).real
