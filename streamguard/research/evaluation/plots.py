"""PNG figures for the HTML reports. User-supplied text is drawn with `parse_math=False`, so that `$` is literal."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.research.leakage.metrics import COSINE_GRID, LeakageResult

_MAX_SUBPLOT_COUNT = 36
_MARKERS = "o+x^"


def plot_leakage(results: Sequence[LeakageResult]) -> bytes:
    """Return a PNG of the cosine distributions, with one subplot for each of the first 36 results."""
    results = results[:_MAX_SUBPLOT_COUNT]
    column_count = min(len(results), 3)
    row_count = math.ceil(len(results) / column_count)
    figure = _create_figure(max(3.7 * column_count, 7), 2.4 * row_count + 0.5)
    min_cosine = min(COSINE_GRID[counts > 0][0] for result in results for counts in result.distributions.values())
    for index, result in enumerate(results, 1):
        axes = figure.add_subplot(
            row_count, column_count, index, xlim=(min_cosine - 0.05, 1), yticks=[], xlabel="cosine"
        )
        for pair_name, counts in result.distributions.items():
            density = scipy.ndimage.gaussian_filter1d(counts / counts.sum(), 6)
            axes.fill_between(COSINE_GRID, density, alpha=0.45, label=pair_name)
        axes.set_title(f"{result.encoder}, {result.group}: {result.index.value:.2f}", parse_math=False, fontsize=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return _encode_png(figure)


def plot_embeddings(embeddings: dict[str, dict[str, Floats]]) -> bytes:
    """Return a t-SNE plot as PNG. `embeddings[condition][speaker]` is (clips, size), for at most four conditions."""
    from sklearn.manifold import TSNE

    groups = [
        (condition, speaker, rows)
        for condition, rows_by_speaker in embeddings.items()
        for speaker, rows in rows_by_speaker.items()
    ]
    all_rows = np.concatenate([rows for _, _, rows in groups])
    coordinates = TSNE(perplexity=min(30, len(all_rows) / 3), metric="cosine", random_state=0).fit_transform(all_rows)
    speakers = list(dict.fromkeys(speaker for _, speaker, _ in groups))
    markers = dict(zip(embeddings, _MARKERS, strict=False))
    figure = _create_figure(8, 6)
    axes = figure.add_subplot(xticks=[], yticks=[])
    start = 0
    for condition, speaker, rows in groups:
        points = coordinates[start : start + len(rows)]
        start += len(rows)
        color_indices = [speakers.index(speaker) % 20] * len(rows)
        axes.scatter(*points.T, 22, marker=markers[condition], c=color_indices, cmap="tab20", vmin=0, vmax=20)
        axes.annotate(speaker, np.median(points, axis=0), fontsize=7, parse_math=False)
    for condition, marker in markers.items():
        axes.scatter([], [], marker=marker, color="gray", label=condition)
    axes.legend()
    return _encode_png(figure)


def _create_figure(width_inches: float, height_inches: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width_inches, height_inches), layout="constrained")


def _encode_png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()
