"""The trained peer: a Fourier neural operator from the `neuraloperator` package."""

import time
from collections.abc import Callable, Sequence

import numpy as np

import numpyro_ino as ino
from numpyro_ino.domains.action import Action
from numpyro_ino.domains.symmetry import Group

BATCH = 20


def train_fno(
    inputs: np.ndarray,
    outputs: np.ndarray,
    *,
    epochs: int = 500,
    seed: int = 0,
    ndim: int | None = None,
    symmetries: Sequence[ino.Symmetry] = (),
    grid: ino.Grid | None = None,
) -> tuple[Callable[[np.ndarray], np.ndarray], float]:
    """Train an FNO, and return its `predict` function and the seconds that training took.

    The FNO has four layers of width 32 and up to 32 modes. It minimises the relative L2 error in
    batches of 20, by AdamW at 5e-3 with cosine decay.

    Arrays are `(n, *shape)` or `(n, *shape, channels)`, and `predict` takes them at any resolution.
    `ndim`, the number of axes of `shape`, is needed only if inputs and outputs both have channels.
    With `symmetries` of a `grid`, each step moves each of its pairs by a random one of them.

    >>> predict, seconds = train_fno(inputs[:100], outputs[:100])
    >>> error = predict(inputs[100:]) - outputs[100:]
    """
    import torch
    from neuralop.models import FNO

    inputs, outputs = np.asarray(inputs), np.asarray(outputs)
    ndim = min(inputs.ndim, outputs.ndim) - 1 if ndim is None else ndim
    if inputs.shape[: ndim + 1] != outputs.shape[: ndim + 1]:
        raise ValueError(
            f"Inputs {inputs.shape} and outputs {outputs.shape} share no {ndim}-dimensional grid. "
            "If both have channels, give `ndim`."
        )

    def channels_first(array: np.ndarray) -> torch.Tensor:
        array = np.array(array, dtype=np.float32, order="C")
        return torch.from_numpy(array).reshape(*array.shape[: ndim + 1], -1).movedim(-1, 1)

    def images(array: np.ndarray, side: str) -> torch.Tensor:
        if not symmetries:
            return channels_first(array)[None]
        elements = Group(tuple(symmetries)).elements
        moved = (Action.on(grid).apply(g, array) * np.array(getattr(g, side)) for g in elements)
        return torch.stack([channels_first(each) for each in moved])

    x, y = images(inputs, "inputs"), images(outputs, "outputs")
    torch.manual_seed(seed)
    model = FNO(
        n_modes=tuple(min(32, size) for size in x.shape[3:]),
        in_channels=x.shape[2],
        out_channels=y.shape[2],
        hidden_channels=32,
        n_layers=4,
    )
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    start = time.perf_counter()
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(BATCH):
            batch = torch.randint(len(x), rows.shape) if symmetries else 0, rows
            errors = (model(x[batch]) - y[batch]).flatten(1).norm(dim=1)
            loss = (errors / y[batch].flatten(1).norm(dim=1)).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        schedule.step()
    seconds = time.perf_counter() - start
    model.eval()

    def predict(new_inputs: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            values = torch.cat([model(part) for part in channels_first(new_inputs).split(BATCH)])
        result = values.movedim(1, -1).double().numpy()
        return result if outputs.ndim > ndim + 1 else result[..., 0]

    return predict, seconds
