"""Plot the record's error against its time: `fit`'s three efforts, beside two peers."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import record
import tables

HERE = Path(__file__).resolve().parent
ROWS = {"burgers_smooth": "Burgers", "shallow_water": "Shallow water"}
EFFORTS = {"quick": "quick", "fit": "normal", "thorough": "thorough"}
PEERS = {"kernel_ridge": ("s", "C1"), "augmented_fno": ("^", "C2")}


def draw(ax, results, commit, row):
    def point(*key):
        return results[*key, row]["seconds"], results[*key, row]["error"]

    points = {label: point(method, commit) for method, label in EFFORTS.items()}
    ax.loglog(*zip(*points.values(), strict=True), "o-", label="fit, by effort")
    for label, place in points.items():
        ax.annotate(label, place, (-7, -4), textcoords="offset points", ha="right", color="C0")
    for peer, (marker, colour) in PEERS.items():
        ax.loglog(*point(peer, ""), marker, color=colour, label=tables.TITLES[peer])
    ax.set(title=ROWS[row], xlabel="seconds, on two cores")
    ax.margins(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE.parent / "docs/figures/efforts.png")
    path, commit = parser.parse_args().out, tables.commit_of(tables.PAGE.read_text("utf-8"))
    results = record.of_commits(record.read(HERE / "accuracy.csv"), commit)
    figure, axes = plt.subplots(1, len(ROWS), figsize=(10, 3.8), layout="constrained")
    for ax, row in zip(axes, ROWS, strict=True):
        draw(ax, results, commit, row)
    axes[0].set_ylabel("relative test error")
    axes[0].legend(loc="lower left")
    figure.savefig(path, dpi=110)
