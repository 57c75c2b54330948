"""The speaker encoder interface. torch is not imported until `Encoder.module` is accessed."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import pad_or_trim
from streamguard.audio.preprocessing import normalize_and_trim, trim_ends
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.config import Calibration, EncoderConfig
from streamguard.encoders.ge2e_partials import PARTIAL_LENGTH, compute_padded_length
from streamguard.errors import EncoderError
from streamguard.runtime.onnx_sessions import open_session
from streamguard.runtime.parallel import get_cpu_count, map_ordered

if TYPE_CHECKING:
    from torch import nn

_MAX_CPU_BATCH_LENGTH = 16 * ENCODER_SAMPLE_RATE  # A larger batch needs more memory and is no faster.
_MAX_GPU_BATCH_LENGTH = 120 * ENCODER_SAMPLE_RATE  # Needs as much memory as the longest input of `embed`.
_MIN_INPUT_LENGTH = ENCODER_SAMPLE_RATE // 2  # Graphs that pool over time fail on a few frames.
_MIN_CHATTERBOX_LENGTH = 400  # One frame. Its graph pads a short input itself.
_MAX_INPUT_LENGTH = 120 * ENCODER_SAMPLE_RATE  # Bounds memory use. No cloning system takes a longer reference.


def l2_normalize(vectors: np.ndarray) -> Floats:
    """Return `vectors` as float32 with unit length along the last axis. Zero vectors remain zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-12), np.float32)


@dataclass(eq=False)
class Encoder:
    """A speaker encoder, with one model for scoring and a lazily built torch module for gradients.

    Attributes:
        run_model: Maps waveforms (batch, samples) to unnormalized embeddings. Some graphs require a batch size of 1.
        build_module: Creates `module`.
        load_calibration: Provides `calibration`.
        onnx_path: The exported graph that `run_model` executes, if any.
        source: The catalog name or absolute path from which the encoder can be loaded again.
        weights_digest: SHA-256 of the weights, or the revision that pins them.
    """

    name: str
    config: EncoderConfig
    run_model: Callable[[Floats], Floats]
    build_module: Callable[[], "nn.Module"]
    load_calibration: Callable[["Encoder"], Calibration]
    onnx_path: Path | None = None
    source: str = ""
    weights_digest: str = ""

    @cached_property
    def module(self) -> "nn.Module":
        """Differentiable map from waveforms (batch, samples) to embeddings (batch, embedding_size).

        Moving it to a device affects only this instance. Its CPU weights may be shared: never modify them in place.
        """
        return self.build_module()

    @cached_property
    def calibration(self) -> Calibration:
        return self.load_calibration(self)

    @property
    def cache_key(self) -> str:
        """Identifies the weights and config, for stored results that depend on the embeddings."""
        return f"{self.weights_digest} {self.config.format_cache_key()}"

    @property
    def calibrated_cache_key(self) -> str:
        """`cache_key` for stored results that also depend on the calibration."""
        return f"{self.cache_key} {self.calibration.format_cache_key()}"

    def embed(self, speech: Floats, *, repeat_short: bool = False) -> Floats:
        """Return the unit-length embedding of `speech`, with the publisher's preprocessing.

        Args:
            speech: Mono waveform at 16 kHz.
            repeat_short: Repeat a clip that is shorter than 1.6 s, as an attacker would. With zero padding, all short
                clips have similar embeddings.

        Raises:
            EncoderError: Inference failed or returned a non-finite value.
        """
        speech = self._prepare_waveform(speech, repeat_short=repeat_short)
        slice_count = max(math.ceil(len(speech) / _MAX_INPUT_LENGTH), 1)
        embeddings = [self._embed_batch(waveform[None])[0] for waveform in np.array_split(speech, slice_count)]
        return l2_normalize(np.sum(embeddings, axis=0))

    def embed_segments(self, waveforms: Sequence[Floats]) -> Floats:
        """Return `embed(waveform, repeat_short=True)` for waveforms of a few seconds, as (count, embedding_size)."""
        # GE2E's inputs can be padded to a few common lengths. Padding would change any other encoder's embeddings.
        is_ge2e = self.config.architecture == "ge2e"
        embeddings: dict[int, Floats] = {}
        pending_batches: dict[int, dict[int, Floats]] = defaultdict(dict)  # Length: waveforms by index.

        def embed_pending(length: int) -> None:
            batch = pending_batches.pop(length)
            embeddings.update(zip(batch, self._embed_batch(np.stack(list(batch.values()))), strict=True))

        for index, waveform in enumerate(waveforms):
            if len(waveform) > _MAX_INPUT_LENGTH:
                embeddings[index] = self.embed(waveform, repeat_short=True)
                continue
            prepared = self._prepare_waveform(waveform, repeat_short=True)
            length = compute_padded_length(len(prepared)) if is_ge2e else len(prepared)
            batch_length = (len(pending_batches[length]) + 1) * length
            if pending_batches[length] and batch_length > self._max_batch_length:
                embed_pending(length)
            pending_batches[length][index] = pad_or_trim(prepared, length)
        for length in list(pending_batches):
            embed_pending(length)
        return np.array([embeddings[index] for index in range(len(waveforms))])

    def compute_centroid(self, waveforms: list[Floats]) -> Floats:
        """Return the unit-length mean of the embeddings of `waveforms`, each mono at 16 kHz."""
        embeddings = list(map_ordered(self.embed, waveforms, get_cpu_count()))
        return l2_normalize(np.sum(embeddings, axis=0))

    @cached_property
    def _max_batch_length(self) -> int:
        """The limit on the total sample count of a batch. 0 if the model must embed one waveform at a time."""
        if self.config.architecture == "onnx" and not self._check_batch_support():
            return 0
        uses_gpu = self.onnx_path and len(open_session(self.onnx_path, gpu=True).get_providers()) > 1
        return _MAX_GPU_BATCH_LENGTH if uses_gpu else _MAX_CPU_BATCH_LENGTH

    def _check_batch_support(self) -> bool:
        """A user's model may fail on a batch, or combine its rows, regardless of the input shape that it declares."""
        noise = np.random.default_rng(0).uniform(-0.1, 0.1, _MIN_INPUT_LENGTH)
        probes = np.array([noise, np.convolve(noise, np.ones(4), "same")], np.float32)
        try:
            batched = self._embed_batch(probes)
            separate = np.concatenate([self._embed_batch(probe[None]) for probe in probes])
        except (EncoderError, RuntimeError, ValueError):
            return False
        return batched.shape == separate.shape and np.allclose(batched, separate, atol=1e-4)

    def _prepare_waveform(self, speech: Floats, *, repeat_short: bool) -> Floats:
        if self.config.trim_db:
            speech = trim_ends(speech, self.config.trim_db)
        if self.config.trims_silence:
            speech = normalize_and_trim(speech)
        if repeat_short or not self.config.trims_silence:
            min_length = _MIN_CHATTERBOX_LENGTH if self.config.architecture == "chatterbox" else _MIN_INPUT_LENGTH
            speech = np.resize(speech, max(len(speech), PARTIAL_LENGTH if repeat_short else min_length))
        return speech

    def _embed_batch(self, waveforms: Floats) -> Floats:
        embeddings = l2_normalize(self.run_model(waveforms).reshape(len(waveforms), -1))
        if not np.isfinite(embeddings).all():
            raise EncoderError(f"{self.name} returned a non-finite embedding")
        return embeddings
