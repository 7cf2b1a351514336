"""The trained peer on meshes: an FNO on a grid that covers the mesh."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from matplotlib.tri import Triangulation
from scipy import sparse

BATCH = 10

Predict = Callable[[np.ndarray], np.ndarray]


@dataclass
class Raster:
    """A grid of some `shape`, with sparse matrices that move values to it and back to the nodes."""

    shape: tuple[int, ...]
    to_grid: sparse.csr_array
    to_nodes: sparse.csr_array

    @classmethod
    def over_triangles(cls, points: np.ndarray, cells: np.ndarray, size: int) -> "Raster":
        """A square grid that is read bilinearly, and is 0 outside the triangles.

        It has a margin, which keeps opposite walls apart in the FNO's periodic convolutions.
        """
        margin = size // 16
        at = margin + (points - points.min(0)) / np.ptp(points, axis=0) * (size - 1 - 2 * margin)
        pixels = np.indices((size, size), dtype=float).reshape(2, -1)
        found = Triangulation(*at.T, cells).get_trifinder()(*pixels)
        (inside,) = np.nonzero(found >= 0)
        corners = cells[found[inside]]
        frames = np.insert(at[corners], 2, 1.0, axis=-1).swapaxes(1, 2)
        shares = np.linalg.solve(frames, np.insert(pixels.T[inside], 2, 1.0, axis=-1)[..., None])
        entries = shares.ravel(), (inside.repeat(3), corners.ravel())
        hats = np.maximum(0, 1 - abs(at.T[..., None] - np.arange(size)))
        bilinear = (hats[0][:, :, None] * hats[1][:, None]).reshape(len(points), -1)
        to_grid = sparse.csr_array(entries, (size**2, len(points)))
        return cls((size, size), to_grid, sparse.csr_array(bilinear))

    @classmethod
    def round_a_curve(cls, points: np.ndarray) -> "Raster":
        """A periodic axis of the points of a closed curve, in the order of their angles."""
        x, y = ((points - points.mean(0)) / points.std(0)).T
        ordering = sparse.eye_array(len(points), format="csr")[np.argsort(np.arctan2(y, x))]
        return cls((len(points),), ordering, ordering.T.tocsr())


def train_masked_fno(
    inputs: np.ndarray,
    outputs: np.ndarray,
    raster: Raster,
    free: np.ndarray,
    *,
    epochs: int = 200,
    centred: bool = False,
) -> Predict:
    """Train `neuraloperator`'s FNO on a `raster`, and return its `predict` function.

    It reads the standardised inputs `(n, m[, channels])`, the domain's mask and the coordinates. It
    predicts the outputs `(n, m)` at the `free` nodes. It has four layers of width 32, with 16 modes
    on each of two axes or 64 on one. It minimises the relative L2 error at the nodes in batches of
    10, by AdamW at 5e-3 with cosine decay. The last epoch's weights are kept.

    If `centred`, each node's mean is taken from the inputs and the outputs. That suits runs that
    vary about one shape. The mean of random fields is noise, which the network would have to undo.
    """
    import torch
    from neuralop.models import FNO

    def tensor(array):
        return torch.from_numpy(np.array(array, dtype=np.float32, order="C"))

    inputs = np.atleast_3d(inputs)
    centre = inputs.mean(axis=0 if centred else (0, 1))
    spread = (inputs - centre).std(axis=(0, 1))

    def images(functions):
        channels = np.insert((np.atleast_3d(functions) - centre) / spread, 0, 1.0, axis=-1)
        moved = [(raster.to_grid @ each).T.reshape(-1, *raster.shape) for each in channels]
        return tensor(moved)

    x, y, mean = images(inputs), tensor(outputs), tensor(outputs.mean(axis=0) * centred)
    readout = tensor(raster.to_nodes.toarray().T * free) * (y - mean).std()
    modes = (16, 16) if len(raster.shape) == 2 else (64,)
    torch.manual_seed(0)
    model = FNO(modes, in_channels=x.shape[1], out_channels=1, hidden_channels=32, n_layers=4)

    def forward(batch):
        return mean + model(batch).flatten(1) @ readout

    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH):
            loss = ((forward(x[rows]) - y[rows]).norm(dim=1) / y[rows].norm(dim=1)).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        schedule.step()
    model.eval()

    def predict(new_inputs):
        with torch.no_grad():
            return torch.cat([forward(part) for part in images(new_inputs).split(BATCH)]).numpy()

    return predict
