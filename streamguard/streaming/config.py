"""Resolves the options of `live` and `pipe` into a picklable configuration for their worker processes."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from streamguard.config.preset import BroadcastPreset, DisguisePreset, GuardPreset, PresetSource, load_stream_preset
from streamguard.config.profile import Profile, ProfileSource, load_preset_profile
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.loading import get_encoder_name, load_encoders, select_encoders
from streamguard.encoders.profile_encoders import get_enrollment_embeddings, load_profile_encoders
from streamguard.engine.disguise import Disguise
from streamguard.engine.guard import Guard
from streamguard.engine.processor import Processor
from streamguard.errors import PresetError, UsageError
from streamguard.runtime.asr_weights import fetch_asr_weights
from streamguard.scoring.report import CAVEAT
from streamguard.scoring.speakers import find_enrolled_speakers
from streamguard.streaming.broadcast import BroadcastProcessor
from streamguard.streaming.monitor import StreamMonitor

StreamPreset = GuardPreset | BroadcastPreset | DisguisePreset

_DISGUISE_CAVEAT = "The voice is disguised. An attacker who estimates the pitch and formant shifts can undo much of it."


@dataclass(frozen=True)
class StreamConfig:
    """All that a process needs to create a stream's processor and monitor."""

    preset: StreamPreset
    profile: Profile | None  # Only a guard preset has one.
    encoder_sources: tuple[str, ...] = ()  # The monitor's encoders, which are also a broadcast's target encoders.
    excluded_encoders: tuple[str, ...] = ()
    unavailable_encoders: dict[str, str] = field(default_factory=dict)  # name -> cause
    device: str = "auto"
    # Drawn here so that a disguise stays the same when the audio process restarts.
    seed: int = field(default_factory=lambda: secrets.randbits(64))

    @contextmanager
    def open_processor(self, *, blocking: bool) -> Iterator[Processor]:
        """Yield the preset's processor, not yet prepared. `blocking` is passed to a `BroadcastProcessor`."""
        if isinstance(self.preset, GuardPreset):
            yield Guard(self.profile, preset=self.preset)
        elif isinstance(self.preset, DisguisePreset):
            yield Disguise(preset=self.preset, seed=self.seed)
        else:
            broadcast = BroadcastProcessor(self.preset, self.encoder_sources, self.device, blocking=blocking)
            with closing(broadcast):
                yield broadcast

    def load_encoders(self) -> tuple[list[Encoder], dict[str, str]]:
        """Return the available encoders, and the cause for each of the others."""
        if self.profile:
            return load_profile_encoders(self.profile, self.encoder_sources, self.excluded_encoders)
        return load_encoders(select_encoders(self.preset.encoders, self.encoder_sources, self.excluded_encoders))

    def create_monitor(self, encoders: Sequence[Encoder], *, checks_rate: bool = False) -> StreamMonitor:
        """Return a monitor for the profile's speaker, if any. `checks_rate` also detects a wrong sample rate."""
        enrolled = find_enrolled_speakers(self.profile, encoders) if self.profile else []
        return StreamMonitor(encoders, enrolled[0] if enrolled else None, checks_rate=checks_rate)

    def format_coverage(self) -> list[str]:
        """Return the lines that tell the user which encoders the stream is protected against, and which not."""
        label = "NOT COVERED" if isinstance(self.preset, BroadcastPreset) else "NOT SCORED"
        lines = [f"{label}: {name}: {cause}" for name, cause in self.unavailable_encoders.items()]
        if isinstance(self.preset, DisguisePreset):
            return [*lines, _DISGUISE_CAVEAT]
        if self.profile:
            return [*lines, f"{self.profile.format_coverage()} {CAVEAT}"]
        target_names = ", ".join(map(get_encoder_name, self.encoder_sources))
        return [*lines, f"Target encoders: {target_names}. {CAVEAT}"]


def build_stream_config(
    preset_source: PresetSource,
    profile_source: ProfileSource,
    *,
    preload_encoders: bool,
    encoders: Sequence[str] = (),
    exclude: Sequence[str] = (),
    device: str = "auto",
) -> StreamConfig:
    """Load the preset and profile, and download, export and calibrate the models, so that workers only load them.

    Args:
        preset_source: A guard, broadcast or disguise preset, or its name or path.
        profile_source: For a guard preset, a profile or its path. None selects the default profile.
        preload_encoders: If False, encoders that only score the output are left to the monitor, so that the stream
            starts immediately.
        encoders: Names or paths that replace the encoders of the preset or profile.
        exclude: Names of encoders to leave out.
        device: The torch device of a broadcast's optimizer.

    Raises:
        PresetError: The preset cannot run on a stream.
        UsageError: The preset uses no profile, or the profile has no embedding for one of `encoders`.
    """
    preset = load_stream_preset(preset_source)
    if not isinstance(preset, StreamPreset):
        raise PresetError(
            f"the preset {preset.name} is for files: a stream requires live, live-fast, shifted, broadcast or disguise"
        )
    if profile_source is not None and not isinstance(preset, GuardPreset):
        raise UsageError(f"the preset {preset.name} uses no profile")
    profile = load_preset_profile(profile_source, preset) if isinstance(preset, GuardPreset) else None
    config = StreamConfig(preset, profile, tuple(encoders), tuple(exclude), device=device)
    if not (preload_encoders or isinstance(preset, BroadcastPreset)):
        return config

    loaded_encoders, unavailable_encoders = config.load_encoders()
    if isinstance(preset, BroadcastPreset) and preset.optimizer.asr_loss_weight:
        fetch_asr_weights()
    if profile:
        _require_enrolled_encoders(profile, loaded_encoders)
    for encoder in loaded_encoders:
        _ = encoder.calibration  # Computed and saved on first access.
    sources = tuple(encoder.source for encoder in loaded_encoders)
    return replace(config, encoder_sources=sources, excluded_encoders=(), unavailable_encoders=unavailable_encoders)


def _require_enrolled_encoders(profile: Profile, encoders: Sequence[Encoder]) -> None:
    missing_names = [
        encoder.name for encoder in encoders if encoder not in get_enrollment_embeddings(profile, [encoder])
    ]
    if missing_names:
        raise UsageError(f"the profile was not made with {', '.join(missing_names)}")
