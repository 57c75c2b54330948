"""Architecture and front-end settings of the voice conversion models, which include their speaker encoders."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from streamguard.config.constants import ENCODER_SAMPLE_RATE, WEIGHTS_DIRECTORY
from streamguard.config.yaml_loader import Settings
from streamguard.errors import UsageError
from streamguard.runtime import model_store

CONVERTER_PATHS = {
    name: WEIGHTS_DIRECTORY / "converters" / f"{name}.safetensors" for name in ("adain-vc", "vqmivc", "ge2e-vc")
}
_STATISTICS_FILE_NAMES = ("attr.pkl", "stats.npy")  # Mel statistics of the published AdaIN-VC and VQMIVC.


class MelConfig(Settings):
    """Log-mel front end. Lengths are in samples at `sample_rate`. The defaults are those of the bundled converters."""

    sample_rate: int = ENCODER_SAMPLE_RATE
    fft_length: int = 1024
    frame_length: int = 1024
    hop_length: int = 256
    bins: int = 80
    low_hz: float = 0
    high_hz: float = 8000
    pre_emphasis: float = 0
    floor: float = 1e-4  # Lower bound of a mel magnitude.
    ceiling: float = 1e4  # Upper bound of a mel magnitude.
    rms: float | None = 0.05  # The waveform is first normalized to this RMS.
    trim_db: float | None = None  # Leading and trailing audio this far below the peak level is removed.


class ConvBankConfig(Settings):
    """Parallel convolutions with kernel sizes 1 to 8, followed by one downsampling residual block per stride."""

    bank_width: int  # Output channels of each parallel convolution.
    width: int  # Channels of the residual blocks.
    strides: tuple[int, ...]
    output_size: Annotated[int, Field(alias="size")]


class QuantizerConfig(Settings):
    """VQMIVC's vector-quantized content encoder and its decoder."""

    width: int
    code_size: Annotated[int, Field(alias="size")]
    code_count: Annotated[int, Field(alias="codes")]
    decoder_widths: tuple[int, int, int]  # First LSTM, second LSTM, post-net.


class ConverterConfig(Settings):
    """A whole converter. It is stored in the metadata of its weight file."""

    family: Literal["adain-vc", "vqmivc"]
    mel: MelConfig
    speaker: ConvBankConfig | None  # None if the converter uses GE2E embeddings.
    content: ConvBankConfig | None = None  # AdaIN-VC only.
    decoder_width: int = 0  # AdaIN-VC only.
    quantizer: Annotated[QuantizerConfig | None, Field(alias="quantiser")] = None  # VQMIVC only.
    harmonics: bool = False  # Whether to append the layer in research/conversion/harmonics.py.


_PUBLISHED_STRIDES = (1, 2, 1, 2, 1, 2)
PUBLISHED_ADAIN_VC = ConverterConfig(
    family="adain-vc",
    mel=MelConfig(
        sample_rate=24_000,
        fft_length=2048,
        frame_length=1200,
        hop_length=300,
        bins=512,
        high_hz=12_000,
        pre_emphasis=0.97,
        ceiling=10,
        rms=None,
        trim_db=15,
    ),
    speaker=ConvBankConfig(bank_width=128, width=128, strides=_PUBLISHED_STRIDES, output_size=128),
    content=ConvBankConfig(bank_width=128, width=128, strides=_PUBLISHED_STRIDES, output_size=128),
    decoder_width=128,
)
PUBLISHED_VQMIVC = ConverterConfig(
    family="vqmivc",
    mel=MelConfig(fft_length=400, frame_length=400, hop_length=160, low_hz=80, high_hz=7600, floor=1e-10, rms=None),
    speaker=ConvBankConfig(bank_width=128, width=128, strides=_PUBLISHED_STRIDES, output_size=256),
    quantizer=QuantizerConfig(width=512, code_size=64, code_count=512, decoder_widths=(512, 1024, 512)),
)


def is_published_checkpoint(path: Path) -> bool:
    """Return whether `path` is a directory with the mel statistics of a published converter."""
    return any((path / name).is_file() for name in _STATISTICS_FILE_NAMES)


def find_published_files(directory: Path) -> tuple[Path, Path]:
    """Return the paths of the checkpoint and of the mel statistics in `directory`.

    Raises:
        UsageError: `directory` does not contain exactly one of each.
    """
    checkpoint_paths = [path for suffix in ("ckpt", "pt") for path in directory.glob(f"[!.]*.{suffix}")]
    statistics_paths = [directory / name for name in _STATISTICS_FILE_NAMES if (directory / name).is_file()]
    if len(checkpoint_paths) != 1 or len(statistics_paths) != 1:
        raise UsageError(
            f"{directory} must contain exactly one checkpoint (.ckpt or .pt), "
            "and either attr.pkl (AdaIN-VC) or stats.npy (VQMIVC)"
        )
    return checkpoint_paths[0], statistics_paths[0]


def compute_converter_digest(path: Path) -> str:
    """Return the SHA-256 of a weight file, or the digests of a published checkpoint's files joined by "+"."""
    file_paths = find_published_files(path) if path.is_dir() else [path]
    return "+".join(map(model_store.compute_file_digest, file_paths))
