"""The methods that `fit` is compared with. Each is trained on some runs, and returns `predict`."""

import warnings
from functools import partial
from itertools import product

import numpy as np
from scipy.spatial.distance import cdist

import numpyro_ino as ino

COMPONENTS, PIXELS = 10, 32
# Widths are multiples of the median distance between the training inputs.
WIDTHS, RIDGES = 2.0 ** np.arange(-6, 6.5, 0.5), 10.0 ** np.arange(-12, 2)


def ridge(x, y):
    from sklearn.linear_model import RidgeCV

    # Only the span of the inputs counts. On a large mesh, all the coefficients would fill memory.
    basis = np.linalg.qr(x.T).Q
    model = RidgeCV(alphas=np.logspace(-6, 6, 49)).fit(x @ basis, y)
    return lambda new: model.predict(new @ basis)


def pca_gp(x, y):
    """A Gaussian process for each principal component of the outputs, on those of the inputs."""
    from sklearn.decomposition import PCA
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

    left, right = (PCA(min(COMPONENTS, *z.shape), random_state=0).fit(z) for z in (x, y))
    unit = np.sqrt(left.explained_variance_.sum())
    kernel = ConstantKernel() * RBF() + WhiteKernel(0.1)
    with warnings.catch_warnings(action="ignore"):  # of hyperparameters that rest on a bound
        processes = [
            GaussianProcessRegressor(kernel, normalize_y=True).fit(left.transform(x) / unit, column)
            for column in right.transform(y).T
        ]

    def predict(new):
        columns = [each.predict(left.transform(new) / unit) for each in processes]
        return right.inverse_transform(np.transpose(columns))

    return predict


def squared_exponential(r):
    return np.exp(-(r**2) / 2)


def matern(r):
    return (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r)


def kernel_ridge(x, y):
    """Kernel ridge regression between whole inputs, on centred outputs.

    The least relative error in leave-one-out validation chooses the kernel, its width, the ridge,
    and whether each input value is standardised.
    """
    centred = y - y.mean(axis=0)
    # A rotation onto the span of the outputs keeps every error, and leaves at most n columns.
    rotated, sizes = np.linalg.qr(centred.T, mode="r").T, np.linalg.norm(y, axis=1)
    spread, candidates = x.std(axis=0), []
    for scale in (1, np.where(spread > 0, spread, 1)):
        distances = cdist(x / scale, x / scale)
        median = np.median(distances[distances > 0])
        for kernel, width in product((squared_exponential, matern), median * WIDTHS):
            values, vectors = np.linalg.eigh(kernel(distances / width))
            for penalty in RIDGES:
                inverse = vectors / (values.clip(0) + penalty) @ vectors.T
                errors = np.linalg.norm(inverse @ rotated, axis=1) / np.diag(inverse)
                candidates.append((np.mean(errors / sizes), scale, kernel, width, penalty))
    _, scale, kernel, width, penalty = min(candidates, key=lambda candidate: candidate[0])

    def gram(new):
        return kernel(cdist(new / scale, x / scale) / width)

    weights = np.linalg.solve(gram(x) + penalty * np.eye(len(x)), centred)
    return lambda new: y.mean(axis=0) + gram(new) @ weights


def on_tables(regress, inputs, outputs, row, domain):
    """Train a method of tables, whose columns are the values that no training run lacks."""
    read, written = (np.isfinite(x).all(axis=0) for x in (inputs, outputs))
    predict_table = regress(inputs[:, read], outputs[:, written])

    def predict(new):
        predicted = np.full((len(new), *outputs.shape[1:]), np.nan)
        predicted[:, written] = predict_table(new[:, read]).reshape(len(new), -1)
        return predicted

    return predict


def fno(inputs, outputs, row, domain, augmented=False):
    from fno import train_fno
    from masked_fno import Raster, train_masked_fno

    if augmented and not row.symmetries:
        raise ValueError("This row declares no symmetries.")
    if not isinstance(domain, ino.Mesh):
        symmetries = row.symmetries if augmented else ()
        options = {"symmetries": symmetries, "grid": domain, "ndim": domain.ndim} | row.fno
        return train_fno(inputs, outputs, **options)[0]

    def at_nodes(x):
        """Parameters become constant functions."""
        return x if x.shape[1] == domain.size else np.repeat(x[:, None], domain.size, axis=1)

    if domain.cells is None:
        raster = Raster.round_a_curve(domain.points)
    else:
        raster = Raster.over_triangles(domain.points, domain.cells, PIXELS)
    predict = train_masked_fno(at_nodes(inputs), outputs, raster, domain.free, **row.fno)
    return lambda new: predict(at_nodes(new))


PEERS = {
    "ridge": partial(on_tables, ridge),
    "kernel_ridge": partial(on_tables, kernel_ridge),
    "pca_gp": partial(on_tables, pca_gp),
    "fno": fno,
    "augmented_fno": partial(fno, augmented=True),
}
