"""Figures 3 and 4: defense rate and speech metrics against the distortion, which increases with ε."""

from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

# By panel title: the record's column for the protected speech (solid line), and for its clone (dashed line).
PANELS = {
    "Figure 3: defended (Eq. 11)": ("eq11", None),
    "Figure 4: identified": ("eq9", "identified"),
    "Figure 4: DNSMOS": ("protected_dnsmos", "clone_dnsmos"),
    "Figure 4: CER": ("protected_cer", "clone_cer"),
    "Figure 4: WER": ("protected_wer", "clone_wer"),
}
PRINTED_COLUMNS = ("mcd", "eq9", "eq10", "eq11")


def compute_column_means(runs, column):
    """Return the mean of `column` over the trial records of each run."""
    return [np.nanmean([record[column] for record in records]) for records in runs]


def plot_sweeps(sweep_records, path):
    """Save the figures, and print their main values. `sweep_records` maps (method, multiple of ε) to trial records."""
    runs_by_method = defaultdict(list)
    for (method, _), records in sweep_records.items():
        runs_by_method[method].append(records)
    figure = Figure((11, 5.6), layout="constrained")
    *panel_axes, legend_axes = figure.subplots(2, 3).flat
    for index, (method, runs) in enumerate(runs_by_method.items()):
        print(method, {column: np.round(compute_column_means(runs, column), 2).tolist() for column in PRINTED_COLUMNS})
        distortions_db, color = compute_column_means(runs, "mcd"), f"C{index}"
        for axes, (title, (protected_column, clone_column)) in zip(panel_axes, PANELS.items(), strict=True):
            axes.plot(distortions_db, compute_column_means(runs, protected_column), "o-", color=color, label=method)
            if clone_column:
                clone_means = compute_column_means(runs, clone_column)
                axes.plot(distortions_db, clone_means, "x--", color=color, label=f"{method}, clone")
            axes.set(title=title, xlabel="MCD (dB)")
    legend_axes.axis("off")
    legend_axes.legend(*panel_axes[-1].get_legend_handles_labels(), loc="center")
    figure.savefig(path, dpi=90)
