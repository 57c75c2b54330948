"""Speech recognition with a Whisper model or wav2vec2. Each model is loaded once per process and device."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from streamguard_kernels.jit import Floats

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.runtime.hub_models import WAV2VEC2, WHISPER, HubModel, fetch_model_directory

MAX_DURATION_S = 30  # Whisper ignores the rest of a longer input.
_MAX_TOKENS_PER_S = 6  # Above any speaking rate. Without a limit, Whisper can loop on unintelligible speech.
_MODEL_LOAD_LOCK = threading.Lock()


def transcribe_speech(speech: Floats, model: HubModel, device: str, dtype: Any = "float32") -> str:
    """Return the English transcript of `speech`.

    Args:
        speech: Mono at 16 kHz. For Whisper, at most `MAX_DURATION_S` long.
        model: `WAV2VEC2` or any Whisper model.
        device: The name of a torch device.
        dtype: The precision of Whisper, as a torch dtype or its name.
    """
    with _MODEL_LOAD_LOCK:
        transcriber = _load_wav2vec2(device) if model == WAV2VEC2 else _load_whisper(model, device, dtype)
    return transcriber(speech)


def compute_error_rates(references: list[str], hypotheses: list[str]) -> tuple[float, float]:
    """Return the character and word error rates over all texts, after Whisper's English normalization.

    This is for evaluation only, and needs the `evaluation` extra.
    """
    import jiwer

    normalize_text = _load_whisper_processor(WHISPER).tokenizer.normalize
    references, hypotheses = list(map(normalize_text, references)), list(map(normalize_text, hypotheses))
    return float(jiwer.cer(references, hypotheses)), float(jiwer.wer(references, hypotheses))


@cache
def _load_whisper_processor(source: HubModel) -> Any:
    from transformers import WhisperProcessor

    return WhisperProcessor.from_pretrained(fetch_model_directory(source))


@cache
def _load_whisper(source: HubModel, device: str, dtype: Any) -> Callable[[Floats], str]:
    from transformers import WhisperForConditionalGeneration

    processor = _load_whisper_processor(source)
    directory = fetch_model_directory(source)
    model = WhisperForConditionalGeneration.from_pretrained(directory, dtype=dtype).eval().to(device)

    def run_whisper(speech: Floats) -> str:
        features = processor(speech, sampling_rate=ENCODER_SAMPLE_RATE, return_tensors="pt").input_features
        max_token_count = 10 + _MAX_TOKENS_PER_S * len(speech) // ENCODER_SAMPLE_RATE
        token_ids = model.generate(
            features.to(device, model.dtype), language="en", task="transcribe", max_new_tokens=max_token_count
        )
        return str(processor.decode(token_ids[0], skip_special_tokens=True))

    return run_whisper


@cache
def _load_wav2vec2(device: str) -> Callable[[Floats], str]:
    from transformers import pipeline

    asr_pipeline = pipeline("automatic-speech-recognition", fetch_model_directory(WAV2VEC2), device=device)
    return lambda speech: str(asr_pipeline(speech)["text"])
