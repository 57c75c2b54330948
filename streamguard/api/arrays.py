"""The one-line functions for arrays."""

from collections.abc import Sequence

from numpy.typing import ArrayLike
from streamguard_kernels.jit import Floats

from streamguard.api.arguments import MODEL_LOADING_LOCK, convert_to_array, validate_arguments
from streamguard.api.outcomes import raise_for_status
from streamguard.api.protector import Protector
from streamguard.audio.arrays import validate_array
from streamguard.config.preset import PresetSource
from streamguard.config.profile import ProfileSource
from streamguard.config.system import DEFAULT_SYSTEM, SystemSource, load_system
from streamguard.encoders.loading import EncoderSource
from streamguard.protection.track_pipeline import protect_array
from streamguard.scoring.advice import Operation
from streamguard.scoring.report import Report


@validate_arguments
def protect_and_report(
    audio: ArrayLike,
    sample_rate: int,
    *,
    preset: PresetSource | None = None,
    profile: ProfileSource = None,
    encoders: Sequence[EncoderSource] = (),
    without: Sequence[str] = (),
    seed: int = 0,
    device: str = "auto",
) -> tuple[Floats, Report]:
    """Return the output of `protect` with its report, whatever the verdict. Check `report.fully_protected`."""
    protector = Protector(
        preset, profile=profile, encoders=encoders, without=without, seed=seed, device=device, preload=False
    )
    return protector.protect_and_report(audio, sample_rate)


@validate_arguments
def protect(
    audio: ArrayLike,
    sample_rate: int,
    *,
    preset: PresetSource | None = None,
    profile: ProfileSource = None,
    encoders: Sequence[EncoderSource] = (),
    without: Sequence[str] = (),
    seed: int = 0,
    device: str = "auto",
) -> Floats:
    """The one-line form of `Protector(preset, ...).protect(audio, sample_rate)`. Models stay loaded between calls."""
    protected, report = protect_and_report(
        audio, sample_rate, preset=preset, profile=profile, encoders=encoders, without=without, seed=seed, device=device
    )
    raise_for_status(protected, report)
    return protected


@validate_arguments
def anonymize_audio(
    audio: ArrayLike,
    sample_rate: int,
    *,
    system: SystemSource = DEFAULT_SYSTEM,
    speaker: str | None = None,
    encoders: Sequence[EncoderSource] = (),
    seed: int = 0,
    device: str = "auto",
) -> Floats:
    """Resynthesize English speech in a synthetic voice, and replace all other sound with silence.

    The result, the errors and the remaining arguments are those of `Protector` and its `protect`.

    Args:
        system: The name or YAML path of an anonymization system.
        speaker: "fixed" or "random". The default is the system's.
        encoders: They only score the output.
    """
    from streamguard.anonymize.renderer import AnonymizingRenderer

    array = convert_to_array("audio", audio)
    input_audio = validate_array(array, sample_rate)
    with MODEL_LOADING_LOCK:
        renderer = AnonymizingRenderer(load_system(system, speaker), encoders=encoders, seed=seed, device=device)
    anonymized, report = protect_array(renderer, input_audio, int(sample_rate))
    anonymized = anonymized.reshape(array.shape)
    raise_for_status(anonymized, report.with_operation(Operation.ANONYMIZE))
    return anonymized
