import io

import pytest
import soundfile

from streamguard.audio.vad import VoiceDetector
from tests.support.guards import ONE_STEP_GUARD_YAML

pytest.importorskip("starlette")

_OPTIMIZER_PRESET = "extends: balanced\ndescription: {}\nencoders: [{}]\noptimiser: {{words: 0, {}}}\n"
PRESET_TEXTS = {
    "quick": _OPTIMIZER_PRESET.format("A few large steps", "ge2e", "steps: 4, costs: {loudness: 0.1, crowding: 0}"),
    "weak": _OPTIMIZER_PRESET.format("Too small a change", "ge2e", "steps: 1, retries: 0")
    + "shaping: {max_gain_db: 1}",
    "endless": _OPTIMIZER_PRESET.format("Runs until cancelled", "ge2e", "steps: 2000, inner_steps: 50"),
    "partial": "extends: quick.yaml\ndescription: One encoder is unavailable\nencoders: [ge2e, wavlm]",
    "unavailable": "extends: quick.yaml\ndescription: No encoder is available\nencoders: [wavlm]",
    "one-step-guard": ONE_STEP_GUARD_YAML,
}


def encode_audio(audio, sample_rate=16_000, file_format="WAV"):
    buffer = io.BytesIO()
    soundfile.write(buffer, audio, sample_rate, format=file_format)
    return buffer.getvalue()


@pytest.fixture(scope="session")
def preset_args(tmp_path_factory, ge2e_encoder):
    """Options that offer the presets in `PRESET_TEXTS`. The models that they need are then installed."""
    VoiceDetector()
    directory = tmp_path_factory.mktemp("presets")
    for name, text in PRESET_TEXTS.items():
        (directory / f"{name}.yaml").write_text(text)
    return [f"--preset={directory / name}.yaml" for name in PRESET_TEXTS]


@pytest.fixture(scope="session")
def speech_wav(speech):
    """The bytes of a WAV file with 4 s of speech."""
    return encode_audio(speech[:64_000])
