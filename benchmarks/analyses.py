"""A statistician's analyses: repeated visits, sparse curves, counts, and a simulator's calibration.

docs/benchmarks.md states the methods.
"""

import time
import warnings

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import command_line, load, relative_error, report
from numpyro import handlers
from scipy import stats

import numpyro_ino as ino

numpyro.enable_x64()

GRID = ino.Grid(12, length=1.0, boundary="open")
(X,) = GRID.coordinates
SUBJECTS = np.repeat(np.arange(24), 3)


def positive(name, median, spread=1.0, shape=()):
    return numpyro.sample(name, dist.LogNormal(np.log(median), spread).expand(shape).to_event())


def share_inside(interval, truth):
    return float(np.mean((interval[0] <= truth) & (truth <= interval[1])))


def diagnostics(posterior):
    table = posterior.summary()
    divergences = int(posterior.idata.sample_stats["diverging"].sum())
    return {
        "r_hat": table["r_hat"].max(),
        "ess": table["ess_bulk"].min(),
        "divergences": divergences,
    }


def waves(count, decay):
    """Cosines whose amplitudes fall as a power of the frequency, `(count, points)`."""
    return np.cos(np.pi * np.outer(np.arange(count), X)) / (1 + np.arange(count)[:, None]) ** decay


def visits_model(f, treated, u):
    def smoothness(name, median):
        return positive(name, median), 2.5

    surface = ino.MaternIntegral(
        *smoothness("length", 0.4), positive("surface", 1.0, 2.0), *smoothness("input_length", 0.4)
    )
    treatment = ino.MaternIntegral(
        *smoothness("treatment_length", 0.4), positive("treatment", 1.0, 2.0), 100.0, np.inf
    )
    kernel = (ino.Scale([1.0, 0.0]) >> surface) + (ino.Scale([0.0, 1.0]) >> treatment)
    subject = ino.Residual(
        *smoothness("subject_length", 0.3), positive("subject", 0.1), groups=SUBJECTS
    )
    visit = ino.Residual(*smoothness("visit_length", 0.3), positive("visit", 0.1))
    options = {"noise": positive("noise", 0.1), "residual": subject + visit}
    numpyro.sample("u", ino.InfiniteNO(kernel, f, GRID, parameters=treated, **options), obs=u)


def studies(arguments):
    """Each has its own truth, a short sum of cosines, which is no draw from the model's prior."""
    shares = []
    for seed in range(3 if arguments.quick else 50):
        rng, count = np.random.default_rng(seed), len(SUBJECTS)
        surface = 2 * waves(4, 1.5).T @ rng.normal(size=(4, 4)) @ waves(4, 1.5)
        effect, treated = rng.normal(size=3) @ waves(3, 1) / 2, SUBJECTS % 2 * 1.0
        f = (rng.normal(size=(24, 8))[SUBJECTS] + rng.normal(size=(count, 8))) @ waves(8, 0.5) / 2
        own = 0.4 * rng.normal(size=(24, 6))[SUBJECTS] + 0.15 * rng.normal(size=(count, 6))
        u = f * GRID.weights @ surface.T + np.outer(treated, effect) + own @ waves(6, 1)
        u += 0.1 * rng.normal(size=u.shape)
        model = jax.tree_util.Partial(visits_model, f, treated[:, None], u)
        posterior = ino.infer(
            model, method="laplace", groups=SUBJECTS, starts=1, num_samples=32, progress=False
        )
        row = []
        for options in ({}, {"calibrate": False}):
            both = posterior.predict(
                0 * f[:2], parameters=[1.0, 0.0], include_noise=False, **options
            )
            effects = posterior.effects(0 * f[0], parameters=0.5, **options)
            row += [
                share_inside(both.contrast([1, -1]).interval(), effect),
                share_inside(effects.interval(), surface),
            ]
        shares.append(row)
    names = ["contrast", "surface", "uncalibrated_contrast", "uncalibrated_surface"]
    errors = np.std(shares, 0) / len(shares) ** 0.5
    return dict(zip(names, np.mean(shares, 0), strict=True)) | {"standard_errors": errors.round(3)}


def ishigami(arguments):
    """Quick fits on ten random designs of each size. The first-order indices precede the total."""
    first, second, both = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.08 * np.pi**8 / 225
    exact = np.array([first, second, 0, first + both, second, both]) / (first + second + both)
    numbers = {}
    for runs in (100, 300):
        rows = []
        for seed in range(2 if arguments.quick else 10):
            p = np.random.default_rng(seed).uniform(-np.pi, np.pi, (runs, 3))
            y = np.sin(p[:, 0]) * (1 + 0.1 * p[:, 2] ** 4) + 7 * np.sin(p[:, 1]) ** 2
            posterior = ino.fit(None, y, None, parameters=p, effort="quick", progress=False)
            found = posterior.sensitivity([stats.uniform(-np.pi, 2 * np.pi)] * 3, seed=seed)
            ends = ("", "_lower", "_upper")
            rows.append([np.r_[found[f"first_order{x}"], found[f"total_order{x}"]] for x in ends])
        estimate, lower, upper = np.swapaxes(rows, 0, 1)
        numbers[f"error_{runs}"] = np.abs(estimate - exact).mean()
        numbers[f"width_{runs}"] = np.mean(upper - lower)
        numbers[f"coverage_{runs}"] = share_inside((lower, upper), exact)
    return numbers


def own_points(_):
    """24 decays, each seen at both ends and at eight times of its own."""
    rng = np.random.default_rng(0)
    rates, times = (
        rng.uniform(0.5, 1.5, (24, 2)),
        [np.r_[0, np.sort(rng.uniform(0, 2, 8)), 2] for _ in range(24)],
    )
    new, union = rng.uniform(0.6, 1.4, (10, 2)), np.unique(times)
    whole, truth = (x[:, :1] * np.exp(-x[:, 1:] * union) for x in (rates, new))
    pivoted = np.where([np.isin(union, own) for own in times], whole, np.nan)
    interpolated = [
        np.interp(union, own, row[np.isfinite(row)])
        for own, row in zip(times, pivoted, strict=True)
    ]
    numbers = {}
    for name, outputs in {"pivoted": pivoted, "interpolated": interpolated}.items():
        posterior = ino.fit(
            None, outputs, ino.Mesh(union), parameters=rates, effort="quick", progress=False
        )
        prediction = posterior.predict(parameters=new)
        numbers[f"{name}_error"] = relative_error(prediction.mean, truth)
        numbers[f"{name}_coverage"] = share_inside(prediction.interval(), truth)
    return numbers


def gait(arguments):
    """In each of five folds, fill every fourth point of the test curves; or their second half."""
    (x, y), grid = load(arguments.data, "gait"), ino.Grid(20, length=1.0)
    hidden = {"gaps": np.arange(20) % 4 == 1, "continued": np.arange(20) >= 10}
    errors = {}
    for fold in range(1 if arguments.quick else 5):
        test = np.arange(len(x)) % 5 == fold
        posterior, truth = (
            ino.fit(x[~test], y[~test], grid, effort="quick", progress=False),
            y[test],
        )
        for name, mask in hidden.items():
            prediction = posterior.predict(x[test], known=np.where(mask, np.nan, truth))
            lower, upper = prediction.interval()
            parts = {
                name: prediction.mean - truth,
                f"{name}_coverage": (lower <= truth) & (truth <= upper),
                f"{name}_without_known": posterior.predict(x[test]).mean - truth,
            }
            if name == "gaps":
                parts["neighbours"] = (np.roll(truth, 1, 1) + np.roll(truth, -1, 1)) / 2 - truth
            for key, values in parts.items():
                errors.setdefault(key, []).extend(np.ravel(values[:, mask]))
    return {
        k: np.mean(x) if "coverage" in k else np.sqrt(np.mean(np.square(x)))
        for k, x in errors.items()
    }


def counts_model(f, family, counts=None):
    hidden = (
        ino.MaternConv(positive("lengthscale", 0.25, 0.7), 1.5, 10.0) + ino.Bias(0.1) >> ino.Erf()
    )
    kernel, grid = (
        hidden >> ino.Linear(positive("variance", 1.0)),
        ino.Grid(13, 1.0, boundary="open"),
    )
    level = numpyro.sample("level", dist.Normal(2.0))
    rate = jnp.exp(ino.sample_operator("log_rate", kernel, f, grid, loc=level))
    if family == "poisson":
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)
    else:
        numpyro.sample(
            "counts", dist.NegativeBinomial2(rate, positive("concentration", 7.0)), obs=counts
        )


def counts(arguments):
    """26 × 13 counts from each likelihood, and both models of each. The first fit is cold."""
    rng, families, numbers = np.random.default_rng(0), ("negative_binomial", "poisson"), {}
    angles = np.pi * np.outer(np.arange(4), np.linspace(0, 1, 13))
    f = (rng.normal(size=(26, 4)) / [1, 1, 2, 3] @ np.cos(angles))[: 4 if arguments.quick else None]
    truth = {"lengthscale": 0.25, "variance": 1.0, "level": 3.0, "concentration": 6.0}
    for family in families:
        simulator = handlers.seed(handlers.condition(counts_model, truth), 0)
        data, fits = handlers.trace(simulator).get_trace(f, family)["counts"]["value"], {}
        for model in families:
            start = time.perf_counter()
            fits[model] = ino.infer(counts_model, f, model, data, progress=False)
            own = {"seconds": time.perf_counter() - start} | diagnostics(fits[model])
            report(arguments, "analyses", f"{model} model of {family} counts", own)
        scores = {name: az.loo(x.idata, pointwise=True) for name, x in fits.items()}
        numbers[f"best_for_{family}"] = az.compare(scores).index[0]
        terms = [np.ravel(x.loo_i if hasattr(x, "loo_i") else x.elpd_i) for x in scores.values()]
        gains = (terms[0] - terms[1]) * (1 if family == families[0] else -1)
        numbers[f"gain_of_{family}"] = f"{gains.sum():.1f} ± {gains.std() * len(gains) ** 0.5:.1f}"
    return numbers


def flyer_model(design, between_channels, outputs):
    """The runs, and then the experiment at unknown parameters, with a discrepancy of its own."""
    setting = numpyro.sample("setting", dist.Uniform(-1, 1).expand(design.shape[1:]).to_event())
    first = ino.Scale(positive("weights", 0.5, 1.0, design.shape[1:])) >> ino.Linear() + ino.Bias(
        1.0
    )
    kernel = first >> ino.Erf() >> ino.Linear(positive("variance", 10.0))
    noise, discrepancy = positive("noise", 0.05), positive("discrepancy", 0.2)
    noises = jnp.append(jnp.full(len(design), noise), jnp.hypot(noise, discrepancy))[:, None]
    options = {"noise": noises, "out_channels": 12, "channel_covariance": between_channels}
    operator = ino.InfiniteNO(
        kernel, None, None, parameters=jnp.vstack([design, setting]), **options
    )
    numpyro.sample("velocities", operator, obs=outputs)


def flyer_plate(arguments):
    """Calibrate the hydrocode's eleven parameters against the experiment, from 100 runs."""
    with np.load(arguments.data / "flyer_plate.npz") as data:
        rows = data["train"][: 20 if arguments.quick else 100]
        parameters, runs, observed = (
            data["params"][rows],
            data["y"][rows].reshape(-1, 12),
            data["observed"].ravel(),
        )
    low, span, mean, spread = (
        parameters.min(0),
        np.ptp(parameters, axis=0),
        runs.mean(0),
        runs.std(0),
    )
    outputs = (np.vstack([runs, observed]) - mean) / spread
    between = 0.99 * np.corrcoef(runs.T) + 0.01 * np.eye(12)
    start = time.perf_counter()
    posterior = ino.infer(
        flyer_model, 2 * (parameters - low) / span - 1, between, outputs, progress=False
    )
    numbers = {"seconds": time.perf_counter() - start, "draws": len(posterior)} | diagnostics(
        posterior
    )
    posterior.save(path := arguments.out / "flyer_plate.nc")
    loaded = ino.load(path)
    fitted = loaded.predict(parameters=lambda sites: sites["setting"], include_noise=False)
    return numbers | {
        "misfit_before": float(np.sqrt(np.mean(outputs[-1] ** 2))),
        "misfit_after": float(np.sqrt(np.mean((fitted.mean - outputs[-1]) ** 2))),
        "spread_over_prior": (loaded.samples["setting"].std(0) * 3**0.5).round(2),
    }


CASES = {case.__name__: case for case in (studies, ishigami, own_points, gait, counts, flyer_plate)}

if __name__ == "__main__":
    arguments = command_line(__doc__, list(CASES))
    warnings.simplefilter("ignore")  # of Pareto's k̂
    for name in arguments.cases:
        if name in ("gait", "flyer_plate") and not arguments.data:
            print(f"{name}: skipped, as it needs --data DIR")
        else:
            report(arguments, "analyses", name, CASES[name](arguments))
