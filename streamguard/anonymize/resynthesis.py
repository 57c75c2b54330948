"""Resynthesizes speech in the synthetic voice (Akti et al., 2024). No input sample is copied to the output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.anonymize.alignment import align_text_prior, resize_frames
from streamguard.anonymize.content import ContentFeatures
from streamguard.anonymize.f0_controller import F0Controller, extract_normalized_contour
from streamguard.anonymize.piper_vits import LATENT_SIZE, VITS_HOP_LENGTH, VITS_SAMPLE_RATE, PiperVits
from streamguard.anonymize.prior import PriorEncoder
from streamguard.anonymize.transcribe import MAX_DURATION_S, transcribe_speech
from streamguard.audio.arrays import pad_or_trim, resample
from streamguard.audio.preprocessing import WEBRTC_FRAME_LENGTH
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.system import HubModelConfig, ResynthesisSystem
from streamguard.runtime.hub_models import HubModel
from streamguard.runtime.torch_device import get_autocast_dtype

_NOISE_SCALE = 0.3  # As a fraction of the prior's standard deviation.
_PREDICTION_SCALE = 1.2  # Compensates for the regression's shrinkage towards the mean.
_SPEED_RANGE, _LOG_F0_SHIFT_RANGE, _F0_VARIATION_RANGE = (0.8, 1.1), (-0.25, 0.1), (0.7, 1.2)
_PAUSE_SEARCH_FRAME_LENGTH = 4 * WEBRTC_FRAME_LENGTH


@dataclass(frozen=True)
class PseudoSpeaker:
    """A variant of the synthetic voice. The defaults leave it unchanged."""

    speed: float = 1  # The playback speed, which scales both the formants and F0.
    log_f0_shift: float = 0  # In addition to that of `speed`.
    f0_variation: float = 1  # Multiplies the standard deviation of log F0.

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> Self:
        """Draw each field from a uniform distribution."""
        return cls(rng.uniform(*_SPEED_RANGE), rng.uniform(*_LOG_F0_SHIFT_RANGE), rng.uniform(*_F0_VARIATION_RANGE))


@dataclass(frozen=True, eq=False)
class Resynthesizer:
    """The pipeline from content features through the VITS prior, flow and decoder. `load_anonymizer` builds it."""

    system: ResynthesisSystem
    extract_content: Callable[[Floats], ContentFeatures]
    prior_encoder: PriorEncoder
    f0_controller: F0Controller
    vits: PiperVits
    device: torch.device

    def __call__(self, speech: Floats, seed: int) -> Floats:
        """Convert mono `speech` at 16 kHz to the same duration at VITS_SAMPLE_RATE.

        `seed` determines the prior's noise and, if the system's `speaker` is "random", the pseudo-speaker.
        """
        rng = np.random.default_rng(seed)
        speaker = PseudoSpeaker.from_rng(rng) if self.system.speaker == "random" else PseudoSpeaker()
        output_length = round(len(speech) * VITS_SAMPLE_RATE / ENCODER_SAMPLE_RATE)
        frame_count = int(output_length * speaker.speed / VITS_HOP_LENGTH) + 1

        means = resize_frames(self._compute_prior_means(speech), frame_count)
        noise = rng.standard_normal((frame_count, LATENT_SIZE), np.float32)
        prior_sample = (means + _NOISE_SCALE * noise) * self.f0_controller.prior_stds
        if self.system.keep_pitch:
            contour = resize_frames(extract_normalized_contour(speech), frame_count)
            log_f0 = speaker.log_f0_shift + speaker.f0_variation * self.f0_controller.log_f0_std * contour
            prior_sample = self.f0_controller.apply_contour(self.vits, prior_sample, np.asarray(log_f0, np.float32))

        waveform = self.vits.decode_latent(self.vits.apply_flow(prior_sample))
        return pad_or_trim(resample(waveform, VITS_SAMPLE_RATE * speaker.speed, VITS_SAMPLE_RATE), output_length)

    def _compute_prior_means(self, speech: Floats) -> Floats:
        """Return the prior's means (10 ms frames, LATENT_SIZE), in units of its standard deviation."""
        with torch.no_grad():
            features = self.prior_encoder.apply_bottleneck(self.extract_content(speech))
            predicted_means: Floats = self.prior_encoder(features[None])[0].cpu().numpy()
        if self.system.asr_model is None:
            return _PREDICTION_SCALE * predicted_means
        # In the ASR + TTS cascade, the prediction determines only the timing of the transcript's tokens.
        text_prior = self.vits.encode_text(self._transcribe_speech(speech, self.system.asr_model))
        token_means = text_prior.means / self.f0_controller.prior_stds
        return np.asarray(token_means[align_text_prior(predicted_means, token_means, text_prior.durations)])

    def _transcribe_speech(self, speech: Floats, asr_model: HubModelConfig) -> str:
        model, dtype = HubModel(asr_model.repository, asr_model.revision), get_autocast_dtype(self.device)
        return " ".join(transcribe_speech(clip, model, self.device.type, dtype) for clip in _split_at_pauses(speech))


def _split_at_pauses(speech: Floats) -> list[Floats]:
    """Split `speech` at the quietest frame of its middle third, recursively, until Whisper accepts each clip."""
    if len(speech) <= MAX_DURATION_S * ENCODER_SAMPLE_RATE:
        return [speech]
    third_length, frame_length = len(speech) // 3, _PAUSE_SEARCH_FRAME_LENGTH
    search_length = third_length // frame_length * frame_length
    frames = speech[third_length : third_length + search_length].reshape(-1, frame_length)
    split_index = third_length + int(frames.std(axis=1).argmin()) * frame_length + frame_length // 2
    return _split_at_pauses(speech[:split_index]) + _split_at_pauses(speech[split_index:])
