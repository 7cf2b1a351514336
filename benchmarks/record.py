"""The accuracy benchmark's file of results, and the comparison of two commits in it."""

import csv
from statistics import geometric_mean

# A peer's commit is blank, as its results do not depend on the package.
KEY = ("method", "commit", "row")
FORMATS = {
    "error": ".4g",
    "coverage": ".3f",
    "log_score": ".3f",
    "seconds": ".1f",
    "cores": ".0f",
    "peak_gb": ".1f",
    "steep_coverage": ".3f",
    "average_coverage": ".3f",
    "finer_error": ".4g",
    "finer_coverage": ".3f",
    "r_hat": ".3f",
    "ess": ".0f",
    "divergences": ".0f",
}
COLUMNS = (*KEY, *FORMATS, "inference", "prior", "failure")


def read(path):
    """Each result by its method, commit and row. Blank cells are left out."""
    if not path.exists():
        return {}
    with path.open(newline="", encoding="utf-8") as file:
        return {
            tuple(line[name] for name in KEY): {
                name: float(text) if name in FORMATS else text
                for name, text in line.items()
                if text and name not in KEY
            }
            for line in csv.DictReader(file)
        }


def store(path, results):
    """Add `results` to the file, in place of any under the same keys."""
    unfinished = path.with_suffix(".tmp")
    with unfinished.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        for key, result in sorted((read(path) | results).items()):
            cells = {name: format(x, FORMATS.get(name, "")) for name, x in result.items()}
            writer.writerow(dict(zip(KEY, key, strict=True)) | cells)
    unfinished.replace(path)


def of_commits(results, commits):
    """`results`; and under `commits`, such as "a+b", each row from the first that has it."""
    chosen = {
        (method, commits, row): result | {"commit": commit}
        for wanted in reversed(commits.split("+"))
        for (method, commit, row), result in results.items()
        if commit == wanted
    }
    return results | chosen


def rescaled(results, reruns):
    """With one commit's times as the `reruns` of a few of its rows imply; and their mean factor."""
    factor = geometric_mean(x["seconds"] / results[key]["seconds"] for key, x in reruns.items())
    (own,) = {key[:2] for key in reruns}
    scaled = {
        key: x | {"seconds": factor * x["seconds"]}
        for key, x in results.items()
        if key[:2] == own and "seconds" in x
    }
    return results | scaled | reruns, factor


def is_complete(result):
    """Whether the runner measured it. Otherwise it holds only errors and coverages."""
    return "seconds" in result or "failure" in result


def compare(results, rows, old, new):
    """A report of `fit`'s change from commit `old` to `new`, over rows that both answer."""
    header = f"{'row':22}{old:>10}{new:>10}{'ratio':>7}"
    header += f"{'coverage':>15}{'log score':>18}{'seconds':>14}"
    lines, pairs, left_out = [header], {}, []
    results = of_commits(of_commits(results, old), new)
    for row in rows:
        sides = {commit: results.get(("fit", commit, row), {}) for commit in (old, new)}
        a, b = sides[old], sides[new]
        answered = {commit for commit, x in sides.items() if "error" in x and is_complete(x)}
        if answered == {old, new}:
            pairs[row] = a, b
            lines.append(
                f"{row:22}{a['error']:10.3g}{b['error']:10.3g}{b['error'] / a['error']:7.2f}"
                f"{a['coverage']:8.1%}{b['coverage']:7.1%}"
                f"{a['log_score']:9.2f}{b['log_score']:9.2f}"
                f"{a['seconds']:7.0f}{b['seconds']:7.0f}"
            )
        elif a or b:
            left_out += [
                f"{row} is left out. At {commit}: {result.get('failure', 'not recorded')}"
                for commit, result in sides.items()
                if commit not in answered
            ]
    if not pairs:
        return "\n".join([*left_out, f"No row has an answer at both {old} and {new}."])

    errors, times = (
        {row: b[name] / a[name] for row, (a, b) in pairs.items()} for name in ("error", "seconds")
    )
    lines += ["", *left_out, f"Over {len(pairs)} of {len(rows)} rows:"]
    for name, ratios in (("Error", errors), ("Time", times)):
        worst = max(ratios, key=ratios.get)
        lines.append(
            f"{name} ratio: geometric mean {geometric_mean(ratios.values()):.3f}, "
            f"worst {ratios[worst]:.3f} ({worst})"
        )
    for side, commit in enumerate((old, new)):
        coverage = {row: pair[side]["coverage"] for row, pair in pairs.items()}
        outside = ", ".join(row for row, x in coverage.items() if not 0.85 <= x <= 0.95)
        lines.append(
            f"{commit}: {sum(pair[side]['seconds'] for pair in pairs.values()):.0f} s in all; "
            f"coverage {min(coverage.values()):.1%} to {max(coverage.values()):.1%}; "
            f"outside 85% to 95%: {outside or 'none'}"
        )
    return "\n".join(lines)
