"""Real-time protection: a shaper driven by an enrolled speaker's guard network."""

from dataclasses import replace

import numpy as np
from streamguard_kernels.guard import BUFFER_COUNT, STATE_DTYPE, predict_gains, process_block
from streamguard_kernels.jit import Floats

from streamguard.config.constants import GUARD_BAND_COUNT, GUARD_LOOKAHEAD_STEPS, GUARD_STEP_MS
from streamguard.config.preset import DEFAULT_LIVE_PRESET, PresetSource, ShapingConfig, load_guard_preset
from streamguard.config.profile import Profile, ProfileSource, load_preset_profile
from streamguard.engine.arguments import validate_number, validate_preset_type
from streamguard.engine.guard_config import make_guard_config
from streamguard.engine.guard_weights import load_guard_weights
from streamguard.engine.processor import Processor
from streamguard.engine.shaper import clamp_strength
from streamguard.engine.stft import StftConfig, compute_stft_latency
from streamguard.engine.warp import create_warp_shifter
from streamguard.errors import ProfileError


class NetworkGainSource:
    """A `GainSource` that runs a guard network every 8 ms. Frames between steps repeat the previous gains.

    Args:
        graph: The network's serialized ONNX graph.

    Raises:
        ProfileError: The graph is not that of a guard network.
    """

    def __init__(self, graph: bytes, shaping: ShapingConfig) -> None:
        self._shaping = shaping
        self._weights = load_guard_weights(graph)
        self.reset()

    def prepare(self, stft: StftConfig, max_stft_frames: int, channel_count: int) -> None:
        self._configs = make_guard_config(stft.sample_rate, channel_count, self._shaping)

    def reset(self) -> None:
        self._states = np.zeros(1, STATE_DTYPE)

    def compute_gains_db(self, power: Floats) -> Floats:
        gains_db = np.empty((len(power), GUARD_BAND_COUNT), np.float32)
        predict_gains(
            self._configs, self._weights.values, self._states, np.ascontiguousarray(power, np.float32), gains_db
        )
        return gains_db


def predict_gains_db(profile: Profile, shaping: ShapingConfig, audio: Floats, sample_rate: int) -> Floats:
    """Return the gains (stft_frames, bands) that `profile` gives a whole clip (samples, channels), with look-ahead.

    Raises:
        ProfileError: The guard does not run, or returns a non-finite gain.
    """
    stft = StftConfig(sample_rate, shaping)
    spectra = stft.compute_spectra(audio)[..., : stft.bin_count]
    power = np.square(spectra.real) + np.square(spectra.imag)

    def run_graph(graph: bytes) -> Floats:
        gain_source = NetworkGainSource(graph, shaping)
        gain_source.prepare(stft, len(power), audio.shape[1])
        return gain_source.compute_gains_db(power)

    gains_db = run_graph(profile.guard_graph)
    if profile.lookahead_graph:
        lookahead_frames = round(GUARD_LOOKAHEAD_STEPS * GUARD_STEP_MS / shaping.hop_ms)
        gains_db[:-lookahead_frames] += run_graph(profile.lookahead_graph)[lookahead_frames:]
    if not np.isfinite(gains_db).all():
        raise ProfileError("the profile's guard returned a non-finite gain")
    gains_db = gains_db.clip(-shaping.max_gain_db, shaping.max_gain_db)
    gains_db *= profile.settings.file_gain_scale
    return gains_db


class Guard(Processor):
    """A Processor that protects one enrolled speaker in real time. It does not score its output or protect others.

        guard = Guard(profile="me.sgp")
        guard.prepare(sample_rate=48_000, max_frames=480, channels=1)  # Slow: call it before the stream starts.
        output = guard.process(block)

    Make one instance for each stream: those of the same profile share its weights. Call an instance from one thread
    at a time, except that any thread may use `strength`. Different instances may be created and run concurrently, and
    `process` releases the GIL while it computes.

    Args:
        profile: The path of a profile, or the file's content as bytes. By default, the one that `streamguard enroll`
            saved.
        preset: "live", "live-fast", "shifted", or the path of a preset that extends "live".

    Raises:
        PresetError: The preset is invalid, or is not a guard preset.
        ProfileError: The profile is missing or invalid.
        UsageError: An argument has the wrong type.
    """

    def __init__(self, profile: ProfileSource = None, *, preset: PresetSource = DEFAULT_LIVE_PRESET) -> None:
        validate_preset_type(preset)
        self.preset = load_guard_preset(preset)
        profile = load_preset_profile(profile, self.preset)
        self.shaping = self.preset.shaping.add_margin(profile.settings.extra_margin_db)
        self._shifter = create_warp_shifter(profile.settings.warp) if profile.settings.warp else None
        self._weights = load_guard_weights(profile.guard_graph)
        # Drops this instance's copies of the graphs.
        self.profile = replace(profile, guard_graph=self._weights.graph, lookahead_graph=None)
        self._strength = 1.0

    @property
    def strength(self) -> float:
        """From 1, as trained, to the preset's `max_strength`. Any thread may set it, and the change is ramped.

        A value outside that range is clamped, and reads back as clamped.
        """
        return self._strength

    @strength.setter
    def strength(self, strength: float) -> None:
        self._strength = clamp_strength(validate_number("strength", strength), float(self.preset.shaping.max_strength))

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        self._configs = make_guard_config(sample_rate, channels, self.shaping)
        self._states = np.empty(1, STATE_DTYPE)
        self._buffers = np.empty((BUFFER_COUNT, self._configs["buffer_length"][0]), np.float32)
        self.latency_samples = compute_stft_latency(int(self._configs["hop_length"][0]))
        if self._shifter:
            self._shifter.prepare(sample_rate, max_frames, channels)
            self.latency_samples += self._shifter.latency_samples

    def reset(self) -> None:
        self._require_prepared("reset")
        if self._shifter:
            self._shifter.reset()
        self._buffers.fill(0)
        self._states.view(np.uint8).fill(0)
        self._states["strength"] = self._strength

    def _process(self, audio: Floats) -> Floats:
        if self._shifter:
            audio = self._shifter.process(audio)
        output = np.empty_like(audio)
        process_block(self._configs, self._weights.values, self._states, self._buffers, audio, self._strength, output)
        return output
