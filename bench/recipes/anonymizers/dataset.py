"""Training data of the anonymizers: real clips with the VITS text prior of their words, and VITS syntheses of those.

wav2vec2 transcribes the clips, so the corpus needs no transcripts.
"""

import json
import re
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import torch

from bench.common import OUTPUT_DIRECTORY, read_training_speakers
from bench.recipes.training import load_or_compute
from streamguard.adversarial.transforms.augmentation import augment_speech
from streamguard.anonymize.content import ContentModel
from streamguard.anonymize.piper_vits import VITS_HOP_LENGTH, VITS_SAMPLE_RATE, PiperVits
from streamguard.audio.arrays import resample
from streamguard.audio.pitch import estimate_f0
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.runtime.hub_models import WAV2VEC2, fetch_model_directory

BASE_FILES_PER_SPEAKER = 18
ALIGNER_SYNTHESIS_COUNT = 40  # The first syntheses also store content features, which initialize the aligner.
PHONETIC_LAYER = 8
MIN_PAUSE_FRAMES = 14
LOG_SPEED_STD = 0.07


@dataclass
class Word:
    """A recognized word. The indices count frames of the content model, and are inclusive."""

    text: str
    first_frame: int
    last_frame: int


def decode_words(logits):
    """Return the words of the greedy CTC path through wav2vec2's `logits` (frames, vocabulary)."""
    vocabulary = json.loads(Path(fetch_model_directory(WAV2VEC2), "vocab.json").read_text())
    # One character per frame: a letter, "|" between words, or "_" for the blank and other special tokens.
    characters = {token_id: token.lower() if len(token) == 1 else "_" for token, token_id in vocabulary.items()}
    ctc_path = "".join(characters[token_id] for token_id in logits.argmax(dim=1).tolist())
    words = []
    for match in re.finditer(r"[^|_]([^|]*[^|_])?", ctc_path):
        text = "".join(character for character, _ in groupby(match[0])).replace("_", "")
        words.append(Word(text, match.start(), match.end() - 1))
    return words


def join_with_pauses(words):
    """Return the text with a comma at each pause, which gives the text prior a silence token there."""
    gaps = [following.first_frame - word.last_frame for word, following in pairwise(words)]
    pairs = zip(words, [*gaps, 0], strict=True)
    return " ".join(f"{word.text}," if gap >= MIN_PAUSE_FRAMES else word.text for word, gap in pairs)


class AnonymizerDataset:
    """Examples are dicts of tensors, cached in out/.

    Attributes:
        paths: The audio files. The first `base_clip_count` hold at most `BASE_FILES_PER_SPEAKER` of each speaker.
        layers: The content model's layers that an example stores, under the keys "layer N".
    """

    def __init__(self, hub_model, layers, device):
        self.vits = PiperVits()
        self._asr_model = ContentModel(WAV2VEC2, device)
        self._content_model = self._asr_model if hub_model == WAV2VEC2 else ContentModel(hub_model, device)
        self.layers = sorted({PHONETIC_LAYER, -1, *layers})
        self.directory = OUTPUT_DIRECTORY / "anonymizers" / f"{Path(hub_model.repository).name}{self.layers}"
        base_paths, extra_paths = [], []
        for utterances in read_training_speakers().values():
            paths = [utterance.path for utterance in utterances]
            base_paths += paths[:BASE_FILES_PER_SPEAKER]
            extra_paths += paths[BASE_FILES_PER_SPEAKER:]
        self.paths = [*np.random.default_rng(0).permutation(sorted(base_paths)), *sorted(extra_paths)]
        self.base_clip_count = len(base_paths)

    def load_clip(self, index):
        """Return a real clip's `text`, its content features, and the prior's `means` and `durations` per token."""
        return load_or_compute(self.directory / f"clip-{index}.pt", lambda: self._analyze_clip(index))

    def load_synthesis(self, index):
        """Return the prior's `means`, the sampled `noise` and the `f0_hz` per frame, for the text of clip `index`."""
        return load_or_compute(self.directory / f"synthesis-{index}.pt", lambda: self._synthesize_clip(index))

    def _analyze_clip(self, index):
        speech = read_mono(self.paths[index])
        if index % 3:  # Two clips in three get another room, microphone and speed.
            speech = augment_speech(speech, len(speech), np.random.default_rng(index), LOG_SPEED_STD)
        content = self._asr_model(speech)
        text = join_with_pauses(decode_words(content.logits))
        prior = self.vits.encode_text(text)
        if self._content_model is not self._asr_model:
            content = self._content_model(speech)
        example = {"means": torch.tensor(prior.means).half(), "durations": torch.tensor(prior.durations), "text": text}
        return example | self._select_features(content)

    def _synthesize_clip(self, index):
        rng = np.random.default_rng(index)
        prior = self.vits.encode_text(self.load_clip(index)["text"])
        durations = np.ceil(prior.durations * rng.lognormal(-0.1, 0.2, len(prior.durations))).astype(int)
        means, stds = prior.means.repeat(durations, axis=0), prior.stds.repeat(durations, axis=0)
        noise = rng.uniform(0.6, 1) * stds * rng.standard_normal(means.shape, np.float32)
        waveform = self.vits.decode_latent(self.vits.apply_flow(means + noise))
        # A VITS frame is not a whole number of samples at 16 kHz, so F0 is tracked at the nearest rate where it is.
        hop_length = round(VITS_HOP_LENGTH * ENCODER_SAMPLE_RATE / VITS_SAMPLE_RATE)
        frame_aligned = resample(waveform, VITS_HOP_LENGTH, hop_length)[hop_length // 2 :]
        f0_hz = estimate_f0(frame_aligned, hop_length)[: len(means)]
        example = {"means": torch.tensor(means), "noise": torch.tensor(noise), "f0_hz": torch.tensor(f0_hz)}
        if index < ALIGNER_SYNTHESIS_COUNT:
            speech = resample(waveform, VITS_SAMPLE_RATE, ENCODER_SAMPLE_RATE)
            example |= self._select_features(self._content_model(speech))
        return example

    def _select_features(self, content):
        features = {f"layer {layer}": content.layers[layer].cpu().clone() for layer in self.layers}
        return features | {"logits": content.logits.cpu()}
