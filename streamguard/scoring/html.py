"""The report of `check` as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
import soundfile
from PIL import Image
from streamguard_kernels.jit import Floats

from streamguard.audio.reader import AudioFile
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.runtime.atomic_write import write_atomically
from streamguard.scoring.check import Checker
from streamguard.scoring.quality import compute_masking_excess_db, compute_spectrogram_db
from streamguard.scoring.report import Report, format_spans, format_timestamp

_EXCERPT_S = 20
_Colormap = dict[float, tuple[int, int, int]]  # RGB by level in dB, interpolated linearly
_LEVEL_COLORMAP: _Colormap = {-70: (12, 10, 34), -45: (110, 32, 110), -20: (235, 110, 50), 0: (252, 250, 190)}
_EXCESS_COLORMAP: _Colormap = {-24: (255, 255, 255), -0.01: (70, 130, 190), 0: (240, 90, 30), 6: (150, 20, 0)}


@dataclass(frozen=True)
class Comparison:
    """An excerpt of a recording and of its original, as data URIs. It contains the unprotected voice."""

    start_s: float
    end_s: float
    audio_uris: dict[str, str]  # by label
    original_image_uri: str
    perturbation_image_uri: str
    excess_image_uri: str


@dataclass(frozen=True)
class PageSection:
    """The part of the page for one recording."""

    name: str
    report: Report
    comparison: Comparison | None  # None without the original


def render_template(template_path: Path, **variables: object) -> str:
    """Render a Jinja template, with HTML escaping of `variables`."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(template_path.parent), autoescape=True)
    return environment.get_template(template_path.name).render(variables)


def build_section(checker: Checker, recording: AudioFile, report: Report) -> PageSection:
    """Return the page's section for `recording`, with the 20 s around its highest score if it has an original."""
    center_s = _find_max_score_time_s(report)
    start_s = max(min(center_s - _EXCERPT_S / 2, report.duration_s - _EXCERPT_S), 0)
    waveforms = checker.read_comparison(recording, start_s, start_s + _EXCERPT_S) if report.quality else None
    comparison = None if waveforms is None else _build_comparison(*waveforms, start_s)
    return PageSection(recording.path.name, report, comparison)


def write_page(path: Path, sections: Sequence[PageSection]) -> bool:
    """Write the page. Return whether it contains the unprotected voice, in which case only its owner can read it."""
    contains_voice = any(section.comparison for section in sections)
    page = render_template(
        Path(__file__).with_name("page.html"),
        sections=sections,
        contains_voice=contains_voice,
        format_timestamp=format_timestamp,
        format_spans=format_spans,
    )
    with write_atomically(path, private=contains_voice) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")
    return contains_voice


def _find_max_score_time_s(report: Report) -> float:
    """Return the start of the segment with the highest cosine relative to its encoder's threshold."""
    if not report.scores:
        return 0
    max_scores = max(report.scores, key=lambda scores: scores.max_segment.similarity - scores.threshold)
    return max_scores.max_segment.start_s


def _build_comparison(original: Floats, processed: Floats, start_s: float) -> Comparison:
    original_db = compute_spectrogram_db(original)
    peak_db = original_db.max()
    return Comparison(
        start_s=start_s,
        end_s=start_s + len(original) / ENCODER_SAMPLE_RATE,
        audio_uris={"A: original": _encode_wav_uri(original), "B: this recording": _encode_wav_uri(processed)},
        original_image_uri=_encode_png_uri(original_db - peak_db, _LEVEL_COLORMAP),
        perturbation_image_uri=_encode_png_uri(compute_spectrogram_db(processed - original) - peak_db, _LEVEL_COLORMAP),
        excess_image_uri=_encode_png_uri(compute_masking_excess_db(original, processed), _EXCESS_COLORMAP),
    )


def _encode_wav_uri(waveform: Floats) -> str:
    buffer = io.BytesIO()
    soundfile.write(buffer, np.clip(waveform, -1, 1), ENCODER_SAMPLE_RATE, "PCM_16", format="WAV")
    return "data:audio/wav;base64," + base64.b64encode(buffer.getvalue()).decode()


def _encode_png_uri(spectrogram_db: Floats, colormap: _Colormap) -> str:
    """Draw `spectrogram_db` (stft_frames, bins) with one pixel for each value and the lowest bin at the bottom."""
    image_db = spectrogram_db.T[::-1]
    rgb_planes = [np.interp(image_db, list(colormap), values) for values in zip(*colormap.values(), strict=True)]
    buffer = io.BytesIO()
    Image.fromarray(np.stack(rgb_planes, axis=-1).astype(np.uint8)).save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
