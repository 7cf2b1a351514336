"""Render the record into the marked blocks of docs/benchmarks.md."""

import re
from pathlib import Path

import record
import rows

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
BLOCK = re.compile(r"(<!-- record: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
ABSENT = "–"

TITLES = {
    "fit": "Error",
    "quick": "Quick",
    "thorough": "Thorough",
    "ridge": "Ridge",
    "kernel_ridge": "Kernel ridge",
    "pca_gp": "PCA + GP",
    "fno": "FNO",
    "augmented_fno": "Augmented FNO",
}
DETAILS = {
    "coverage": ("Coverage", ".0%"),
    "finer_coverage": ("Coverage", ".0%"),
    "steep_coverage": ("Steep", ".0%"),
    "average_coverage": ("Averages", ".0%"),
    "log_score": ("Log score", ".2f"),
    "seconds": ("Seconds", ".0f"),
    "peak_gb": ("GB", ".1f"),
}
USUAL = ["coverage", "log_score", "seconds"]
ON_GRIDS = ["coverage", "steep_coverage", "log_score", "seconds"]
BASELINES = ["fit", "ridge", "kernel_ridge", "pca_gp"]
# Each table's rows, the methods whose errors it shows, and the further columns about the first.
TABLES = {
    "equations": (rows.EQUATIONS, ["fit", "fno", "augmented_fno"], ON_GRIDS),
    "variations": (rows.VARIATIONS, ["fit"], ON_GRIDS),
    "finer": (
        ["darcy_16", "burgers_64_to_128"],
        ["fit", "fno", "augmented_fno"],
        ["finer_coverage"],
        "finer_error",
    ),
    "noisy": (rows.NOISY, ["fit"], ON_GRIDS),
    "meshes": (rows.MESHES, [*BASELINES, "fno"], [*USUAL, "peak_gb"]),
    "measured": (rows.MEASURED, BASELINES, ["coverage", "average_coverage", *USUAL[1:]]),
    "published": (rows.PUBLISHED, BASELINES, USUAL),
    "quick": (
        [*list(rows.PUBLISHED)[:3], *list(rows.MESHES)[2:]],
        ["quick", "kernel_ridge"],
        [*USUAL, "peak_gb"],
    ),
}


def commit_of(page):
    return re.search(r"are those of `([\w+]+)`", page)[1]


def table(results, commit, names, methods, details, error="error"):
    """A Markdown table, with each row's least error in bold, and below it why a row has none."""
    header = ["Row", *(TITLES[x] for x in methods), *(DETAILS[x][0] for x in details)]
    lines, failures = [header, ["---"] * len(header)], []
    for name in names:
        own = results.get((methods[0], commit, name), {})
        found = [own, *(results.get((peer, "", name), {}) for peer in methods[1:])]
        errors = [result.get(error) for result in found]
        known = [x for x in errors if x is not None]
        best = min(known) if len(known) > 1 and error in own else None
        cells = [
            ABSENT if x is None else f"**{x:.3g}**" if x == best else f"{x:.3g}" for x in errors
        ]
        cells += [format(own[x], DETAILS[x][1]) if x in own else ABSENT for x in details]
        if "error" not in own:
            cells[0] = "no answer" if own else "not recorded"
        if "failure" in own:
            failures.append(f"- `{name}`: `{own['failure'].replace('`', '')}`")
        lines.append([f"`{name}`", *cells])
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join([text, "\n".join(failures)]).strip()


def render(page, results, commit):
    """The `page`, with each marked block written afresh for `commit`, or for several."""
    results = record.of_commits(results, commit)

    def block(match):
        opening, name, closing = match.groups()
        if name == "commit":
            text = f"The figures of `fit` are those of `{commit}`: each row's latest."
        else:
            text = table(results, commit, *TABLES[name])
        return f"{opening}\n{text}\n\n{closing}"

    return BLOCK.sub(block, page)
