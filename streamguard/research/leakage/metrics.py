"""Source speaker leakage metrics (Wellington, Liu and Yamagishi), from histograms of cosines between clips."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy.stats
from streamguard_kernels.jit import Floats

COSINE_GRID = np.linspace(-1, 1, 1001)  # Cosines are quantized to this grid, which makes resampling fast.
_EXCLUDED_BIN = len(COSINE_GRID)
_RESAMPLE_COUNT = 500

# These names are released, as keys of a result's `means`, `distances` and `distributions`.
PAIR_NAMES = ("source–target", "source–converted", "target–converted", "source–source")
_SOURCE_TARGET, _SOURCE_CONVERTED, _TARGET_CONVERTED, _SOURCE_SOURCE = range(len(PAIR_NAMES))
_COMPARISONS = (
    (_SOURCE_TARGET, _SOURCE_CONVERTED),
    (_SOURCE_TARGET, _TARGET_CONVERTED),
    (_SOURCE_TARGET, _SOURCE_SOURCE),
    (_TARGET_CONVERTED, _SOURCE_CONVERTED),
)
_DISTANCE_NAMES = [f"{PAIR_NAMES[first]} to {PAIR_NAMES[second]}" for first, second in _COMPARISONS]
_METRIC_NAMES = ("index", "poster_l", *PAIR_NAMES, *_DISTANCE_NAMES)


@dataclass(frozen=True)
class ConversionEmbeddings:
    """The unit-norm embeddings (clips, size) for one source speaker."""

    source: Floats
    target: Floats
    converted: Floats
    source_indices: np.ndarray  # for each converted clip, the row of its input in `source`, or -1 if unknown


class Estimate(NamedTuple):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f}–{self.high:.3f})"

    def to_dict(self) -> dict[str, float]:
        """Return the JSON object. Its keys are released."""
        return {"value": self.value, "low": self.low, "high": self.high}


@dataclass(frozen=True)
class LeakageResult:
    """The leakage that one encoder finds in one group of speakers. The attribute names are released."""

    encoder: str
    group: str
    speakers: int  # number of source speakers
    clips: int  # number of converted clips
    index: Estimate  # 0 for a perfect conversion, 1 for no conversion
    poster_l: Estimate  # the poster's ratio L: 1 for a perfect conversion, 0 for no conversion, with a pole between
    means: dict[str, Estimate]  # mean cosine, by pair name
    distances: dict[str, Estimate]  # earth mover's distance between the distributions of two pairs
    distributions: dict[str, np.ndarray] = field(repr=False)  # histogram over `COSINE_GRID`, by pair name

    @classmethod
    def from_conversions(
        cls, conversions: list[ConversionEmbeddings], encoder: str, group: str = "all"
    ) -> "LeakageResult":
        """Compute the metrics over `conversions`, one per speaker. `encoder` and `group` only label the result.

        The intervals come from a two-level bootstrap, which resamples the speakers and then each speaker's clips.
        """
        speaker_count = len(conversions)
        bin_indices = [_quantize_cosines(conversion) for conversion in conversions]

        def sum_histograms(speaker_indices: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
            per_speaker = [_compute_histograms(conversions[i], bin_indices[i], rng) for i in speaker_indices]
            return np.asarray(np.sum(per_speaker, axis=0))

        histograms = sum_histograms(np.arange(speaker_count), None)
        rng = np.random.default_rng(0)
        draws = rng.integers(speaker_count, size=(_RESAMPLE_COUNT, speaker_count))
        resampled_metrics = [_compute_metrics(sum_histograms(speaker_indices, rng)) for speaker_indices in draws]
        lows, highs = np.nanquantile(resampled_metrics, [0.025, 0.975], axis=0)
        estimates = {
            name: Estimate(float(value), float(low), float(high))
            for name, value, low, high in zip(_METRIC_NAMES, _compute_metrics(histograms), lows, highs, strict=True)
        }
        return cls(
            encoder=encoder,
            group=group,
            speakers=speaker_count,
            clips=sum(len(conversion.converted) for conversion in conversions),
            index=estimates["index"],
            poster_l=estimates["poster_l"],
            means={name: estimates[name] for name in PAIR_NAMES},
            distances={name: estimates[name] for name in _DISTANCE_NAMES},
            distributions=dict(zip(PAIR_NAMES, histograms, strict=True)),
        )

    def as_record(self) -> dict[str, object]:
        """Return the JSON object that `leakage --json` prints. Its keys are released. Histograms omit empty bins."""
        return {
            "encoder": self.encoder,
            "group": self.group,
            "speakers": self.speakers,
            "clips": self.clips,
            "index": self.index.to_dict(),
            "poster_l": self.poster_l.to_dict(),
            "means": {name: estimate.to_dict() for name, estimate in self.means.items()},
            "distances": {name: estimate.to_dict() for name, estimate in self.distances.items()},
            "distributions": {
                name: {"cosines": COSINE_GRID[counts > 0].round(3).tolist(), "counts": counts[counts > 0].tolist()}
                for name, counts in self.distributions.items()
            },
        }


def _quantize_cosines(conversion: ConversionEmbeddings) -> list[np.ndarray]:
    """Return a matrix of indices into `COSINE_GRID` for each of `PAIR_NAMES`.

    The cosine of a clip with itself or with its own conversion gets the index `_EXCLUDED_BIN`.
    """
    source, target, converted = conversion.source, conversion.target, conversion.converted
    cosines_by_pair = (source @ target.T, source @ converted.T, target @ converted.T, source @ source.T)
    max_index = len(COSINE_GRID) - 1
    bin_indices = [np.round((cosines.clip(-1, 1) + 1) / 2 * max_index).astype(int) for cosines in cosines_by_pair]
    is_own_conversion = np.arange(len(source))[:, None] == conversion.source_indices
    bin_indices[_SOURCE_CONVERTED][is_own_conversion] = _EXCLUDED_BIN
    np.fill_diagonal(bin_indices[_SOURCE_SOURCE], _EXCLUDED_BIN)
    return bin_indices


def _compute_histograms(
    conversion: ConversionEmbeddings, bin_indices: list[np.ndarray], rng: np.random.Generator | None
) -> np.ndarray:
    """Return counts (pairs, grid): of all clips, or with `rng` of clips drawn with replacement."""

    def select_rows(embeddings: Floats) -> np.ndarray:
        clip_count = len(embeddings)
        return np.arange(clip_count) if rng is None else rng.integers(clip_count, size=clip_count)

    source, target, converted = map(select_rows, (conversion.source, conversion.target, conversion.converted))
    rows_by_pair = ((source, target), (source, converted), (target, converted), (source, source))
    selected = (indices[np.ix_(*rows)].ravel() for indices, rows in zip(bin_indices, rows_by_pair, strict=True))
    return np.array([np.bincount(indices, minlength=_EXCLUDED_BIN + 1)[:_EXCLUDED_BIN] for indices in selected])


def _compute_metrics(histograms: np.ndarray) -> list[float]:
    """Return the values of `_METRIC_NAMES` for `histograms` (pairs, grid)."""
    if not histograms.any(axis=1).all():  # A resample that repeats a single clip has only excluded cosines.
        return [np.nan] * len(_METRIC_NAMES)
    distances = {
        (first, second): scipy.stats.wasserstein_distance(
            COSINE_GRID, COSINE_GRID, histograms[first], histograms[second]
        )
        for first, second in _COMPARISONS
    }
    index = distances[_SOURCE_TARGET, _SOURCE_CONVERTED] / max(distances[_SOURCE_TARGET, _SOURCE_SOURCE], 1e-6)
    poster_l = distances[_SOURCE_TARGET, _TARGET_CONVERTED] / max(distances[_TARGET_CONVERTED, _SOURCE_CONVERTED], 1e-6)
    mean_cosines = histograms @ COSINE_GRID / histograms.sum(axis=1)
    return [min(index, 1), poster_l, *mean_cosines, *distances.values()]
