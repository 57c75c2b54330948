"""The audited model: an encoder-decoder ASR model whose label sequences start with a speaker token."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor

from streamguard.audio.arrays import resample
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import EncoderUnavailableError, UsageError
from streamguard.research.evaluation.disk_cache import compute_cache_key
from streamguard.runtime.hub_models import fetch_latest_model_directory, silence_transformers
from streamguard.runtime.torch_device import autocast_bf16

SPEAKER_TOKEN_PATTERN = r"(?i)[<\[]\|?(?:speaker|spkr?)[-_: ]?(.+?)\|?[>\]]"
_DEFAULT_WINDOW_S = 5
_BATCH_DURATION_S = 100
_MAX_PROMPT_LENGTH = 6
_MAX_NEW_TOKENS = 60


class AuditedModel:
    """A frozen Hugging Face speech-to-text model. All waveforms are mono at 16 kHz.

    Args:
        source: A model directory or a hub name. No code from it is run.
        speaker_token_pattern: A regular expression for speaker tokens, whose last group is the speaker's name.
        device: The device that runs the model.

    Attributes:
        speaker_token_ids: The token ID of each speaker, by name.
        weights_digest: The SHA-256 of the parameters.
        window_length: The input length in samples.
        batch_size: The number of windows to process at once.

    Raises:
        UsageError: If `source` cannot be loaded or has no speaker tokens, or the pattern is invalid.
    """

    def __init__(self, source: str, speaker_token_pattern: str, device: torch.device) -> None:
        from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, AutoTokenizer

        self._device = device
        directory = _resolve_model_directory(source)
        self._tokenizer = _load_pretrained(AutoTokenizer, directory)
        self.speaker_token_ids = _find_speaker_tokens(self._tokenizer.get_added_vocab(), speaker_token_pattern)
        if not self.speaker_token_ids:
            raise UsageError(
                f"{source} has no speaker tokens, such as <speaker-19>, so GhostVec has no target. This does not show "
                "that the model leaks nothing. If its tokens have another format, pass it as --speaker-tokens"
            )
        self._feature_extractor = _load_pretrained(AutoFeatureExtractor, directory)
        model = _load_pretrained(AutoModelForSpeechSeq2Seq, directory, dtype=torch.float32, attn_implementation="eager")
        max_token_id = max(self.speaker_token_ids.values())
        vocabulary_size = len(model.get_output_embeddings().weight)
        if max_token_id >= vocabulary_size:
            raise UsageError(
                f"the tokenizer of {source} has the speaker token ID {max_token_id}, but the model has only "
                f"{vocabulary_size} output tokens"
            )
        self.weights_digest = compute_cache_key("", *(weight.detach().numpy().ravel() for weight in model.parameters()))
        self._model = model.eval().requires_grad_(False).to(device)
        window_s = getattr(self._feature_extractor, "chunk_length", _DEFAULT_WINDOW_S)
        self.window_length = round(window_s * ENCODER_SAMPLE_RATE)
        self.batch_size = max(int(_BATCH_DURATION_S // window_s), 1)
        self._prompt = self._find_prompt()

    def extract_features(self, clips: Sequence[Floats]) -> Tensor:
        """Return the batch of input features for `clips`, which must have equal lengths."""
        sample_rate = self._feature_extractor.sampling_rate
        resampled = [resample(clip, ENCODER_SAMPLE_RATE, sample_rate) for clip in clips]
        model_inputs = self._feature_extractor(resampled, sampling_rate=sample_rate)
        input_name = self._feature_extractor.model_input_names[0]
        return torch.tensor(np.array(model_inputs[input_name]), device=self._device)

    def encode_features(self, features: Tensor) -> Tensor:
        """Return the encoder's output (clips, frames, size)."""
        with autocast_bf16(self._device):
            return self._model.get_encoder()(features)[0].float()  # type: ignore[no-any-return]

    def compute_speaker_logits(self, encoder_output: Tensor) -> Tensor:
        """Return the decoder's logits (clips, vocabulary) at the position of the speaker token."""
        return self._compute_next_logits(encoder_output, self._prompt.expand(len(encoder_output), -1))

    def embed_clips(self, clips: Sequence[Floats]) -> Floats:
        """Return (clips, size): the encoder's output averaged over time. Each clip must be `window_length` long."""
        embeddings = []
        for start in range(0, len(clips), self.batch_size):
            features = self.extract_features(clips[start : start + self.batch_size])
            embeddings.append(self.encode_features(features).mean(dim=1).cpu().numpy())
        return np.concatenate(embeddings)

    def transcribe_clips(self, clips: Sequence[Floats]) -> list[str]:
        """Return one greedy hypothesis per clip, without speaker tokens."""
        from transformers import GenerationConfig, GenerationMixin

        eos_token_id = self._tokenizer.eos_token_id
        prompts = self._prompt.expand(len(clips), -1)
        # The model's own generation config may not allow for the speaker token.
        self._model.generation_config = GenerationConfig(
            max_new_tokens=_MAX_NEW_TOKENS,
            eos_token_id=eos_token_id,
            pad_token_id=eos_token_id,
            decoder_start_token_id=int(prompts[0, 0]),
        )
        features = self.extract_features(clips)
        with autocast_bf16(self._device):
            sequences = GenerationMixin.generate(self._model, features, decoder_input_ids=prompts)
        speaker_token_ids = set(self.speaker_token_ids.values())
        text_sequences = ([token for token in row if token not in speaker_token_ids] for row in sequences.tolist())
        return [self._tokenizer.decode(token_ids, skip_special_tokens=True) for token_ids in text_sequences]

    def _compute_next_logits(self, encoder_output: Tensor, token_ids: Tensor) -> Tensor:
        with autocast_bf16(self._device):
            output = self._model(encoder_outputs=(encoder_output,), decoder_input_ids=token_ids, use_cache=False)
        return output.logits[:, -1].float()  # type: ignore[no-any-return]

    def _find_prompt(self) -> Tensor:
        """Return the greedy prefix (1, length) after which a speaker token is most probable.

        Whisper may emit language and task tokens before the speaker token.
        """
        noise = 0.01 * np.random.default_rng(0).standard_normal(self.window_length, np.float32)
        encoder_output = self.encode_features(self.extract_features([noise]))
        token_ids = torch.tensor([[self._model.config.decoder_start_token_id]], device=self._device)
        speaker_probabilities = []
        for _ in range(_MAX_PROMPT_LENGTH):
            probabilities = self._compute_next_logits(encoder_output, token_ids)[0].softmax(dim=0)
            speaker_probabilities.append(float(probabilities[list(self.speaker_token_ids.values())].sum()))
            token_ids = torch.cat([token_ids, probabilities.argmax().reshape(1, 1)], dim=1)
        return token_ids[:, : int(np.argmax(speaker_probabilities)) + 1]


def _resolve_model_directory(source: str) -> str:
    if Path(source).is_dir():
        return source
    try:
        return fetch_latest_model_directory(source)
    except (EncoderUnavailableError, ValueError) as error:
        raise UsageError(f"cannot load {source}, which is not a directory, from the hub: {error}") from error


def _load_pretrained(auto_class: Any, directory: str, **options: Any) -> Any:
    silence_transformers()
    try:
        return auto_class.from_pretrained(directory, trust_remote_code=False, local_files_only=True, **options)
    except Exception as error:  # Each model file is parsed by a different library, with its own exception types.
        reason = str(error).partition("\n")[0]
        raise UsageError(f"cannot load {directory} as a Hugging Face encoder-decoder ASR model: {reason}") from error


def _find_speaker_tokens(vocabulary: dict[str, int], pattern: str) -> dict[str, int]:
    """Return the matching token IDs in ascending order, by the pattern's last group or else by the whole token."""
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    try:
        matches = [re.fullmatch(pattern, token) for token in tokens]
    except re.error as error:
        raise UsageError(f"--speaker-tokens {pattern!r} is not a valid regular expression: {error}") from error
    return {match[match.lastindex or 0]: vocabulary[match.string] for match in matches if match}
