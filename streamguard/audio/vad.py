"""Voice activity detection (VAD): tells speech and singing from instrumental music, noise and silence.

Silero VAD decides where it is confident. It misses voices under loud music or noise, and pyannote's segmentation
model mistakes instruments for voices, so the mean of their logits decides elsewhere.
"""

import numpy as np
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.audio.preprocessing import MIN_SIGNAL_RMS, apply_agc
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import EncoderUnavailableError
from streamguard.runtime import model_store
from streamguard.runtime.model_store import ModelSource
from streamguard.runtime.onnx_sessions import open_session

VAD_MODELS = {
    "silero-vad": ModelSource(
        wheel="https://files.pythonhosted.org/packages/45/e4/"
        "5b8e7edbd7dd64c56a5f2b6794cef3479a9cf6953cd369386a94e5a45f21/silero_vad-6.3-py3-none-any.whl",
        file="silero_vad/data/silero_vad_16k_sequence.onnx",
        sha256="b8918bcf4e9e13870dd43a6eda22ab4faaa0afcb22b9c7cd6bc85900d30cffca",
        megabytes=1.2,
    ),
    "pyannote-segmentation": ModelSource(
        repository="onnx-community/pyannote-segmentation-3.0",
        revision="733a93b6473d019a773298e08cefa686894b1854",
        file="onnx/model.onnx",
        sha256="057ee564753071c0b09b5b611648b50ac188d50846bff5f01e9f7bbf1591ea25",
        megabytes=6,
    ),
}
VAD_FRAME_LENGTH = 512
VAD_FRAME_S = VAD_FRAME_LENGTH / ENCODER_SAMPLE_RATE
HANGOVER_FRAMES = 16  # 0.5 s on each side, for breaths and the quiet ends of words
_CLEAR_HANGOVER_FRAMES = 4

# Hysteresis: a run of possible frames is voice if it contains a certain one.
_POSSIBLE_PROBABILITY, _CERTAIN_PROBABILITY = 0.2, 0.8
_POSSIBLE_LOGIT, _CERTAIN_LOGIT, _SMOOTHING_FRAMES = -2.5, -1, 16
_BACKGROUND_RATIO = 10 ** (-30 / 20)  # of the loudest frame in a window
_SILERO_CONTEXT_LENGTH, _SILERO_BATCH_FRAMES, _SILERO_PRIMING_FRAMES = 64, 4096, 31
_PYANNOTE_WINDOW_FRAMES, _PYANNOTE_MIN_LENGTH = 313, ENCODER_SAMPLE_RATE  # It is trained on 10 s.
_PYANNOTE_HOP_LENGTH, _PYANNOTE_FIRST_CENTER = 270, 495


def vad_mask_to_gain(vad_mask: np.ndarray, sample_count: int, sample_rate: int) -> Floats:
    """Return `vad_mask` as gains (sample_count, 1) that fade between 0 and 1."""
    positions = np.arange(sample_count) / (VAD_FRAME_S * sample_rate) - 0.5
    return np.asarray(np.interp(positions, np.arange(len(vad_mask)), vad_mask), np.float32)[:, None]


def split_vad_frames(audio: Floats) -> Floats:
    """Reshape (..., samples) to (..., vad_frames, VAD_FRAME_LENGTH), padding the last frame with zeros."""
    padding = [(0, 0)] * (audio.ndim - 1) + [(0, -audio.shape[-1] % VAD_FRAME_LENGTH)]
    return np.pad(audio, padding).reshape(*audio.shape[:-1], -1, VAD_FRAME_LENGTH)


def get_sample_indices(frame_indices: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the indices under `sample_count` of the samples in the sorted VAD frames `frame_indices`."""
    indices = (frame_indices[:, None] * VAD_FRAME_LENGTH + np.arange(VAD_FRAME_LENGTH)).reshape(-1)
    return np.asarray(indices[: np.searchsorted(indices, sample_count)])


def extract_speech(audio: Floats, vad_mask: np.ndarray) -> Floats:
    """Return the samples of `audio` (samples, ...) in the frames that `vad_mask` selects."""
    return np.asarray(audio[get_sample_indices(np.flatnonzero(vad_mask), len(audio))])


class VoiceDetector:
    """If a model cannot be fetched, all non-silent frames count as voice, so that no speech is left unprotected."""

    def __init__(self) -> None:
        try:
            self._model_paths = [model_store.fetch_weights(name, source) for name, source in VAD_MODELS.items()]
        except EncoderUnavailableError:
            self._model_paths = []

    def detect_voice(self, waveform: Floats) -> np.ndarray:
        """Return a mask with one entry for each `VAD_FRAME_LENGTH` samples of the restored mono 16 kHz `waveform`."""
        levels = split_vad_frames(waveform).std(axis=1)
        is_active = levels > MIN_SIGNAL_RMS
        if not (self._model_paths and is_active.any()):
            return np.asarray(is_active)
        frames = _split_normalized_frames(waveform)
        probabilities = self._run_silero(frames)
        is_possible, is_certain = probabilities > _POSSIBLE_PROBABILITY, probabilities > _CERTAIN_PROBABILITY
        is_undecided = is_active & ~_apply_hysteresis(is_possible, is_certain)

        for window in np.array_split(np.arange(len(frames)), -(-len(frames) // _PYANNOTE_WINDOW_FRAMES)):
            is_suspect = is_possible[window] | (levels[window] > _BACKGROUND_RATIO * levels[window].max())
            if (is_undecided[window] & is_suspect).any():
                logits = _compute_logits(probabilities[window]) + _compute_logits(self._run_pyannote(frames[window]))
                logits = scipy.ndimage.uniform_filter1d(logits / 2, _SMOOTHING_FRAMES)
                is_possible[window] |= logits > _POSSIBLE_LOGIT
                is_certain[window] |= logits > _CERTAIN_LOGIT
        return np.asarray(_apply_hysteresis(is_possible, is_certain) & is_active)

    def detect_clear_voice(self, waveform: Floats) -> np.ndarray:
        """Like `detect_voice`, but only for a voice that stands clear of its background, and with a short hangover."""
        is_active = split_vad_frames(waveform).std(axis=1) > MIN_SIGNAL_RMS
        if not (self._model_paths and is_active.any()):
            return np.asarray(is_active)
        is_certain = self._run_silero(_split_normalized_frames(waveform)) > _CERTAIN_PROBABILITY
        return np.asarray(scipy.ndimage.maximum_filter1d(is_certain, 2 * _CLEAR_HANGOVER_FRAMES + 1) & is_active)

    def _run_silero(self, frames: Floats) -> Floats:
        session = open_session(self._model_paths[0], gpu=False)
        # From a zero state the model takes any sudden sound for speech, so the start is fed twice.
        parts = [np.zeros(_SILERO_CONTEXT_LENGTH, np.float32), frames[:_SILERO_PRIMING_FRAMES].ravel(), frames.ravel()]
        inputs = np.lib.stride_tricks.sliding_window_view(
            np.concatenate(parts), _SILERO_CONTEXT_LENGTH + VAD_FRAME_LENGTH
        )[::VAD_FRAME_LENGTH]
        hidden = cell = np.zeros((1, 1, 128), np.float32)
        batches = []
        for start in range(0, len(inputs), _SILERO_BATCH_FRAMES):
            feed = {"input": inputs[start : start + _SILERO_BATCH_FRAMES].copy(), "h": hidden, "c": cell}
            probabilities, hidden, cell = session.run(["speech_probs", "hn", "cn"], feed)
            batches.append(probabilities.reshape(-1))
        return np.concatenate(batches)[-len(frames) :]

    def _run_pyannote(self, frames: Floats) -> np.ndarray:
        session = open_session(self._model_paths[1], gpu=False)
        waveform = np.resize(frames, (1, 1, max(frames.size, _PYANNOTE_MIN_LENGTH)))
        no_speaker_log_probabilities = session.run(None, {"input_values": waveform})[0][0, :, 0]
        centers = np.arange(len(no_speaker_log_probabilities)) * _PYANNOTE_HOP_LENGTH + _PYANNOTE_FIRST_CENTER
        frame_centers = (np.arange(len(frames)) + 0.5) * VAD_FRAME_LENGTH
        return np.asarray(np.interp(frame_centers, centers, 1 - np.exp(no_speaker_log_probabilities)))


def _split_normalized_frames(waveform: Floats) -> Floats:
    return apply_agc(split_vad_frames(waveform).ravel()).reshape(-1, VAD_FRAME_LENGTH)


def _compute_logits(probabilities: np.ndarray) -> np.ndarray:
    clipped = np.clip(probabilities, 1e-4, 1 - 1e-3)
    return np.asarray(np.log(clipped / (1 - clipped)))


def _apply_hysteresis(is_possible: np.ndarray, is_certain: np.ndarray) -> np.ndarray:
    runs, _ = scipy.ndimage.label(scipy.ndimage.maximum_filter1d(is_possible | is_certain, 2 * HANGOVER_FRAMES + 1))
    return np.isin(runs, runs[is_certain])
