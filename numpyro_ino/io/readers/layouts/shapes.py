"""The roles of unnamed axes, from the shapes of the inputs `x` and of the outputs `y`."""

from collections.abc import Sequence

from numpyro_ino.io.readers.fields import CHANNEL, FUNCTION, TIME, Role

Shape = tuple[int, ...]
Roles = tuple[Role, ...]


def is_short(size: int, shape: Sequence[int]) -> bool:
    """Whether an axis of `shape` is so short beside the others that it may well hold channels."""
    return size < max(shape) and (size <= 4 or (size < 8 and 3 * size <= max(shape)))


def channels_last(
    x: Shape | None, y: Shape, ndim: int | None, time_axis: int | None, times_given: bool
) -> tuple[Roles, Roles]:
    """Return the roles in `(functions, *points[, channels])`, to which the outputs may add times.

    Without `x`, the outputs must have times. Those are on the second axis, unless `time_axis`
    gives another. Shapes that can be read in two ways raise a `ValueError`.
    """
    position = time_axis or 1
    state = y[:position] + y[position + 1 :]
    must_be_timed = x is None or time_axis is not None
    if x is None:
        _check_trajectories(y, undecided=time_axis is None and ndim is None)
        x = state
    if x[0] != y[0]:
        raise ValueError(
            f"The inputs {x} and outputs {y} hold different numbers of functions. "
            "The first axis of each must count the functions."
        )
    axes = ndim or min(len(x), len(state if must_be_timed else y)) - 1
    if ndim is None and axes > 1 and x[axes:] == (1,):
        axes -= 1  # One entry makes no axis of a grid.
    shape = x[1 : 1 + axes]

    def roles(sizes: Shape) -> Roles:
        """Return the roles in an array without times, or none if it is not on the grid."""
        channels = len(sizes) - 1 - axes
        fits = sizes[1 : 1 + axes] == shape and channels in (0, 1)
        return (FUNCTION, *range(axes), *[CHANNEL] * channels) if fits else ()

    untimed = () if must_be_timed else roles(y)
    timed = roles(state) if ndim or must_be_timed or len(state) <= len(x) else ()
    if not (roles(x) and (timed or untimed)):
        raise ValueError(
            f"The inputs {x} and outputs {y} share no {axes}-dimensional grid. Each must be "
            "(functions, *points[, channels]), or the outputs (functions, times, *points). "
            "If both have channels, give the grid's number of axes as `ndim`."
        )
    if timed and untimed and not times_given and ndim is None:
        raise ValueError(
            f"Outputs of shape {y} may hold times first or channels last. "
            f"Give `times` for the one, or `ndim={axes}` for the other."
        )
    outputs = untimed
    if timed and (times_given or not untimed):
        outputs = (*timed[:position], TIME, *timed[position:])
    if ndim is None and CHANNEL not in roles(x) + outputs:
        _check_no_channels(x, shape)
    return roles(x), outputs


def channels_first(
    x: Shape, y: Shape, ndim: int | None, times_given: bool
) -> tuple[Roles, Roles] | None:
    """Return the roles in neuraloperator's `(functions[, channels][, times], *points)`.

    Returns None if the shapes have neither channels nor times in those places.
    """
    a, b = x[1:], y[1:]
    if ndim is None:
        ndim = len(a)
        if len(a) > 1 and a[1:] == b[-len(a) + 1 :]:
            few = _leads_with_channels(a) and 2 * a[0] <= max(a)
            ndim -= few or len(a) > len(b) or (len(a) == len(b) and a[0] != b[0])
    before_x, before_y = len(a) - ndim, len(b) - ndim
    if x[0] != y[0] or a[-ndim:] != b[-ndim:] or not (0 <= before_x <= 1 and 0 <= before_y <= 2):
        return None
    if before_x + before_y == 0 or (before_x and is_short(a[-1], a) and a[-1] < a[0]):
        return None
    leading: Roles = (CHANNEL, TIME)[:before_y]
    if (before_x, before_y) == (0, 1) and (times_given or not _leads_with_channels(b)):
        leading = (TIME,)
    return (FUNCTION, *[CHANNEL] * before_x, *range(ndim)), (FUNCTION, *leading, *range(ndim))


def _leads_with_channels(shape: Shape) -> bool:
    # Strips of five to seven rows are more common than that many channels along one axis.
    return is_short(shape[0], shape) and (shape[0] <= 4 or len(shape) > 2)


def _check_trajectories(y: Shape, undecided: bool) -> None:
    if len(y) < 3:
        raise ValueError(f"Outputs of shape {y} hold no times. Name the inputs with `inputs=`.")
    if undecided and len(y) == 4 and y[1] == y[2] != y[3]:
        raise ValueError(
            f"Outputs of shape {y} may hold their times last, on a square grid. Give "
            "`time_axis=-1` if so, and otherwise `time_axis=1`, with `ndim=1` for channels last."
        )


def _check_no_channels(x: Shape, shape: Shape) -> None:
    """Refuse a grid that starts or ends with what looks like an axis of channels."""
    if is_short(shape[-1], shape):
        raise ValueError(
            f"The last axis of functions of shape {x} may hold {shape[-1]} channels or points. "
            f"Give `ndim={len(shape) - 1}` for channels, or `ndim={len(shape)}` for points."
        )
    if _leads_with_channels(shape):
        raise ValueError(
            f"The second axis of functions of shape {x} may hold {shape[0]} channels or points. "
            f"Give `ndim={len(shape)}` for points. Channels belong on the last axis: save the "
            f"arrays so, and give `ndim={len(shape) - 1}`."
        )
