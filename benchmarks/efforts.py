"""Plot the record's error against its time: `fit`'s three efforts, beside two peers."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import record
import tables

HERE = Path(__file__).resolve().parent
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
    ax.set(title=row, xlabel="seconds, on two cores", ylabel="relative test error")
    ax.margins(0.12)
    ax.legend(loc="lower left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE.parent / "docs/figures/efforts.png")
    parser.add_argument("--row", default="burgers_smooth", help="one that has all five results")
    arguments, commit = parser.parse_args(), tables.commit_of(tables.PAGE.read_text("utf-8"))
    results = record.of_commits(record.read(HERE / "accuracy.csv"), commit)
    figure, ax = plt.subplots(figsize=(6.5, 4), layout="constrained")
    draw(ax, results, commit, arguments.row)
    figure.savefig(arguments.out, dpi=110)
