"""How far apart two trainings from one start have ended."""

import numpy as np

from workunits.formats.state import Floats

# Adam turns a gradient that is only rounding noise, such as that of a bias before a batch norm,
# into full-sized steps. Below this second moment, a weight's path means nothing.
_NOISE_MOMENT = 1e-14
_NUDGE = 2e-6


def drift(start: Floats, ours: Floats, moments: Floats, theirs: Floats) -> float:
    """The distance between the two ends, as a share of the distance that ours travelled.

    It is NaN if either end is, so test it with `<`.
    """
    start, ours, theirs = (np.asarray(weights, np.float64) for weights in (start, ours, theirs))
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return float("nan")
    meant = moments[1] > _NOISE_MOMENT if len(moments) == 2 else np.ones(len(start), bool)
    # Movement of the size of float32's own rounding is no movement.
    travelled = np.linalg.norm((ours - start)[meant]) + 1e-5 * np.linalg.norm(start) + 1e-30
    return float(np.linalg.norm((ours - theirs)[meant]) / travelled)


def nudged(weights: Floats, seed: int = 0) -> Floats:
    """Changed by a few times float32's rounding: what another machine's arithmetic might do."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], weights.shape)
    return np.asarray(weights * (1 + _NUDGE * signs), weights.dtype)
