"""Decides for each recording whether the user's default profile protects it, instead of the preset's optimizer."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain

from streamguard.audio.chunks import Chunk
from streamguard.audio.track import Track
from streamguard.config.preset import (
    DEFAULT_LIVE_PRESET,
    DEFAULT_PRESET,
    SHIFTED_PRESET,
    PresetSource,
    load_guard_preset,
    load_preset,
)
from streamguard.config.profile import get_default_profile_path, load_preset_profile
from streamguard.encoders.loading import EncoderSource, load_encoders, select_encoders
from streamguard.errors import ProfileError
from streamguard.protection.renderers.profile import ProfileRenderer
from streamguard.protection.track_pipeline import split_track
from streamguard.runtime.device_setting import set_requested_device
from streamguard.scoring.reference_speakers import SpeakerCollector
from streamguard.scoring.scorer import NORMALIZED_THRESHOLD

logger = logging.getLogger(__name__)


class DefaultProfile:
    """The default profile serves the default preset, and the default shifted profile serves "shifted".

    The arguments are those of `create_renderer`. Nothing is loaded until `renderer` is read.
    """

    def __init__(
        self,
        preset: PresetSource | None,
        *,
        encoders: Sequence[EncoderSource],
        exclude: Sequence[str],
        seed: int,
        device: str,
    ) -> None:
        self._preset, self._encoders, self._exclude, self._seed, self._device = preset, encoders, exclude, seed, device
        self._is_shifted = preset is not None
        self._path = get_default_profile_path(shifted=self._is_shifted)

    @property
    def is_available(self) -> bool:
        """Whether the preset has a default profile, and its file exists."""
        return self._path.is_file() and (not self._preset or load_preset(self._preset) == load_preset(SHIFTED_PRESET))

    @cached_property
    def renderer(self) -> ProfileRenderer | None:
        """None if the profile is unreadable, has no guard for files, or failed against one of the job's encoders."""
        guard_preset = load_guard_preset(SHIFTED_PRESET if self._is_shifted else DEFAULT_LIVE_PRESET)
        try:
            profile = load_preset_profile(self._path, guard_preset)
        except ProfileError as error:
            logger.warning("Your default profile is not used: %s", error)
            return None
        if not profile.lookahead_graph or bool(profile.settings.warp) != self._is_shifted:
            return None
        set_requested_device(self._device)
        preset_encoders = load_preset(self._preset or DEFAULT_PRESET).encoders
        encoders, unavailable = load_encoders(select_encoders(preset_encoders, self._encoders, self._exclude))
        protected_digests = {entry.weights_digest for entry in profile.encoders if entry.protected}
        if names := [encoder.name for encoder in encoders if encoder.weights_digest not in protected_digests]:
            logger.info("Your default profile is not used: it does not protect against %s", ", ".join(names))
            return None
        return ProfileRenderer(guard_preset, profile, encoders, unavailable, seed=self._seed, device=self._device)

    def matches_recording(self, name: str, tracks: Iterable[Track], on_chunk: Callable[[], None]) -> bool:
        """Return whether the profile's speaker, and nobody else, speaks in `tracks`. Log it if so."""
        has_speech = False
        for chunk in chain.from_iterable(map(split_track, tracks)):
            on_chunk()
            matches = self._match_speakers(chunk)
            if not all(matches):
                return False
            has_speech |= bool(matches)
        if has_speech:
            other_preset = "" if self._is_shifted else f" For the optimizer alone, choose the preset {DEFAULT_PRESET}."
            logger.info(
                "%s: the voice is that of your profile %s, so its guard is used.%s", name, self._path, other_preset
            )
        return has_speech

    def _match_speakers(self, chunk: Chunk) -> list[bool]:
        assert self.renderer
        collector, (enrolled,) = SpeakerCollector(), self.renderer.known_speakers
        collector.add_chunk("", chunk, self.renderer.compute_reference(chunk))
        return [
            bool(enrolled.score_embeddings(speaker.centroids).min() >= NORMALIZED_THRESHOLD)
            for speaker in collector.find_speakers()
        ]
