"""The ASR feature loss, which preserves intelligibility: the distance between Whisper's features before and after."""

from functools import lru_cache
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from streamguard.audio.preprocessing import MIN_NORMAL_RMS
from streamguard.encoders.features.front_ends import PowerMel
from streamguard.encoders.features.spectra import frame_signal
from streamguard.runtime.model_store import compute_file_digest
from streamguard.runtime.torch_device import forward_checkpointed, get_autocast_dtype

_HEAD_COUNT, _MEL_BIN_COUNT = 6, 80
_ENCODER_KEY_PREFIX = "model.encoder."
_INPUT_RMS = 2 * MIN_NORMAL_RMS
_MIN_RELATIVE_POWER = 1e-8  # Whisper floors its mel spectrogram 80 dB below the maximum.


class WhisperFeatureExtractor(nn.Module):
    """The first layers of Whisper's encoder (Radford et al., 2022), for input of any length up to 30 s.

    Use `load_whisper_features`, which shares one instance between calls.
    """

    def __init__(self, weights_path: Path, device: torch.device) -> None:
        super().__init__()
        self.mel = PowerMel(_MEL_BIN_COUNT).to(device)
        self._dtype = get_autocast_dtype(device)
        with safe_open(weights_path, "pt") as file:
            encoder_keys = filter(lambda key: key.startswith(_ENCODER_KEY_PREFIX), file.keys())
            self._weights = {
                key.removeprefix(_ENCODER_KEY_PREFIX): file.get_tensor(key).to(device, self._dtype)
                for key in encoder_keys
            }
        for key in ("conv1.weight", "conv2.weight"):  # Applied as matrix products, which are faster on a CPU.
            self._weights[key] = self._weights[key].mT.flatten(1)

    def forward(self, mel_power: Tensor) -> Tensor:
        """Convert floored `mel_power` (batch, 10 ms frames, 80) to features (batch, 20 ms frames, 384)."""
        features = (mel_power.log10() / 4 + 1).to(self._dtype)
        features = functional.gelu(self._apply_convolution("conv1", features, stride=1))
        features = functional.gelu(self._apply_convolution("conv2", features, stride=2))
        features = features + self._weights["embed_positions.weight"][: features.shape[1]]
        features = features + self._apply_self_attention("layers.0", features)
        features = features + self._apply_feed_forward("layers.0", features)
        # The remaining blocks of whisper-tiny's 4 layers are slow, and barely preserve more.
        features = features + self._apply_self_attention("layers.1", features)
        return functional.layer_norm(features, features.shape[2:]).float()

    def _apply_convolution(self, name: str, features: Tensor, stride: int) -> Tensor:
        channel_count = features.shape[2]
        padded = functional.pad(features, (0, 0, 1, 1)).flatten(1)
        patches = frame_signal(padded, 3 * channel_count, stride * channel_count).contiguous()
        return self._apply_linear(name, patches)

    def _apply_self_attention(self, layer: str, features: Tensor) -> Tensor:
        normalized = self._apply_layer_norm(f"{layer}.self_attn_layer_norm", features)
        query, key, value = (
            self._apply_linear(f"{layer}.self_attn.{name}", normalized).unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        attention = (query / query.shape[3] ** 0.5 @ key.mT).softmax(dim=3)
        attended = (attention @ value).transpose(1, 2).flatten(2)
        return self._apply_linear(f"{layer}.self_attn.out_proj", attended)

    def _apply_feed_forward(self, layer: str, features: Tensor) -> Tensor:
        normalized = self._apply_layer_norm(f"{layer}.final_layer_norm", features)
        hidden = functional.gelu(self._apply_linear(f"{layer}.fc1", normalized))
        return self._apply_linear(f"{layer}.fc2", hidden)

    def _apply_linear(self, name: str, features: Tensor) -> Tensor:
        return functional.linear(features, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _apply_layer_norm(self, name: str, features: Tensor) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return functional.layer_norm(features, features.shape[2:], weight, bias)


def load_whisper_features(weights_path: Path, device: torch.device) -> WhisperFeatureExtractor:
    """Return the extractor for whisper-tiny's safetensors file, cached by the file's digest and `device`.

    Callers share the result and must not modify or move it.
    """
    return _load_cached_extractor(weights_path, compute_file_digest(weights_path), device)


@lru_cache(4)
def _load_cached_extractor(weights_path: Path, _weights_digest: str, device: torch.device) -> WhisperFeatureExtractor:
    with torch.inference_mode(False):  # Inference tensors could not be used in a backward pass.
        return WhisperFeatureExtractor(weights_path, device)


class AsrFeatureLoss:
    """The distance of Whisper's features from those of fixed `clean` slices (slices, samples) at 16 kHz."""

    def __init__(self, whisper: WhisperFeatureExtractor, clean: Tensor) -> None:
        self._whisper = whisper
        self._level_gains = _INPUT_RMS / (clean.square().mean(dim=1, keepdim=True).sqrt() + 1e-9)
        peak_power = whisper.mel(clean * self._level_gains).amax(dim=(1, 2), keepdim=True)
        self._power_floors = _MIN_RELATIVE_POWER * peak_power + 1e-10
        self._clean_features = self._extract_features(clean)

    def __call__(self, shaped: Tensor) -> Tensor:
        """Return the RMS feature distance (slices,) of `shaped` (slices, samples).

        Unlike a squared distance, it keeps a useful gradient for small changes.
        """
        squared_distances = (self._extract_features(shaped) - self._clean_features).square().mean(dim=(1, 2))
        return (squared_distances + 1e-6).sqrt()

    def _extract_features(self, slices: Tensor) -> Tensor:
        mel_power = self._whisper.mel(slices * self._level_gains)[:, :-1].maximum(self._power_floors)
        return forward_checkpointed(self._whisper, mel_power, slices.numel())
