"""`Protector`: one preset with its models, for arrays and files."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from numpy.typing import ArrayLike
from streamguard_kernels.jit import Floats

from streamguard.api.arguments import MODEL_LOADING_LOCK, PathSource, convert_to_array, validate_arguments
from streamguard.api.files import BatchResult, ResultCallback, process_files
from streamguard.api.outcomes import raise_for_status
from streamguard.audio.array_recording import ArrayRecording
from streamguard.audio.arrays import validate_array
from streamguard.audio.chunks import count_chunks
from streamguard.config.preset import PresetSource
from streamguard.config.profile import ProfileSource
from streamguard.encoders.loading import EncoderSource
from streamguard.errors import UsageError
from streamguard.protection.default_profile import DefaultProfile
from streamguard.protection.file_result import FileResult
from streamguard.protection.files import FileOptions
from streamguard.protection.output_paths import resolve_output_paths
from streamguard.protection.progress import FractionCallback, JobProgress
from streamguard.protection.renderers.base import Renderer
from streamguard.protection.renderers.factory import create_renderer, resolve_source
from streamguard.protection.renderers.observed import ObservedRenderer
from streamguard.protection.track_pipeline import protect_array
from streamguard.scoring.advice import Operation
from streamguard.scoring.report import Report


class Protector:
    """Perturbs speech so that the target encoders no longer recognize its speaker. Other encoders still may.

    Any number of threads may call one instance at once. Each method blocks, and takes these arguments:

    - `progress` receives the completed fraction, which rises from 0 to 1. It may be called on a worker thread.
    - Setting `cancel_event` makes the method raise `JobCancelledError`. No partial output remains.

    Args:
        preset: A name or a YAML path. The default is "balanced", or "live" with a `profile`. Without either
            argument, a recording of the default profile's speaker alone gets that profile.
        profile: Start from this profile's guard, and optimize only what is still recognized.
        encoders: Catalog names, ONNX paths or torch modules that replace the preset's encoders.
        without: Names of encoders to exclude.
        seed: Non-negative seed of the optimizer.
        device: "auto", "cpu", "cuda" or "mps". "cpu" also applies to ONNX Runtime, in the whole process.
        preload: If False, the models are loaded, and their errors raised, when the first valid input needs them.

    Raises:
        StreamGuardError: An argument is invalid, or no encoder could be loaded.
    """

    @validate_arguments
    def __init__(
        self,
        preset: PresetSource | None = None,
        *,
        profile: ProfileSource = None,
        encoders: Sequence[EncoderSource] = (),
        without: Sequence[str] = (),
        seed: int = 0,
        device: str = "auto",
        preload: bool = True,
    ) -> None:
        # Paths are made absolute, because the models may be loaded later or by a cluster's workers.
        options: dict[str, Any] = {
            "encoders": [resolve_source(source) for source in encoders],
            "exclude": list(without),
            "seed": seed,
            "device": device,
        }
        profile = Path(profile).absolute() if isinstance(profile, str | os.PathLike) else profile
        self._renderer_factory = partial(create_renderer, resolve_source(preset), profile=profile, **options)
        self._default_profile = DefaultProfile(resolve_source(preset), **options) if profile is None else None
        self._operation = Operation.PROTECT if profile is None else Operation.PROTECT_WITH_PROFILE
        self._renderer: Renderer[Any] | None = None
        if preload:
            self._load_renderer()
            self._load_default_profile()

    @validate_arguments
    def protect(
        self,
        audio: ArrayLike,
        sample_rate: int,
        *,
        progress: FractionCallback | None = None,
        cancel_event: threading.Event | None = None,
    ) -> Floats:
        """Protect an array.

        Args:
            audio: (samples,) or (samples, channels); floats in ±1, int16 or int32.
            sample_rate: In Hz.

        Returns:
            float32 audio with the shape of `audio`. Audio without a voice is returned unchanged.

        Raises:
            StillRecognisedError: A target encoder still recognizes the speaker.
            InconclusiveError: The protection could not be verified. A subclass of `StillRecognisedError`.

        Warns:
            NotCoveredWarning: An encoder is unavailable.
        """
        protected, report = self.protect_and_report(audio, sample_rate, progress=progress, cancel_event=cancel_event)
        raise_for_status(protected, report)
        return protected

    @validate_arguments
    def protect_and_report(
        self,
        audio: ArrayLike,
        sample_rate: int,
        *,
        progress: FractionCallback | None = None,
        cancel_event: threading.Event | None = None,
    ) -> tuple[Floats, Report]:
        """Return the output of `protect` with its report, whatever the verdict. Check `report.fully_protected`."""
        array = convert_to_array("audio", audio)
        input_audio, sample_rate = validate_array(array, sample_rate), int(sample_rate)
        chunk_count = count_chunks(len(input_audio), sample_rate, input_audio.shape[1])
        with JobProgress(progress, cancel_event) as job_progress:
            selected = self._select_renderer(input_audio, sample_rate, lambda: job_progress.advance(0))
            renderer = ObservedRenderer(selected, chunk_count, job_progress.advance)
            protected, report = protect_array(cast(Renderer[Any], renderer), input_audio, sample_rate)
        return protected.reshape(array.shape), report.with_operation(self._operation)

    @validate_arguments
    def protect_file(
        self,
        input_path: PathSource,
        output_path: PathSource | None = None,
        *,
        overwrite: bool = False,
        bit_rate: int | None = None,
        progress: FractionCallback | None = None,
        cancel_event: threading.Event | None = None,
    ) -> FileResult:
        """Protect an audio or video file. It raises and warns as `protect` does, and writes nothing if it raises.

        Args:
            output_path: A file or an existing directory. The default is NAME.protected.EXT beside the input.
            overwrite: Whether an existing output is replaced. An input is never replaced.
            bit_rate: Of a lossy output, in bit/s. The default is the input's.
        """
        options = FileOptions(overwrite, bit_rate, discard_unprotected=True)
        result = self._process_file(input_path, output_path, options, progress, cancel_event)
        assert result.report
        raise_for_status(None, result.report)
        return result

    @validate_arguments
    def protect_file_and_report(
        self,
        input_path: PathSource,
        output_path: PathSource | None = None,
        *,
        overwrite: bool = False,
        bit_rate: int | None = None,
        progress: FractionCallback | None = None,
        cancel_event: threading.Event | None = None,
    ) -> FileResult:
        """Like `protect_file`, but write the output whatever the verdict. Check `result.report.fully_protected`."""
        return self._process_file(input_path, output_path, FileOptions(overwrite, bit_rate), progress, cancel_event)

    @validate_arguments
    def protect_files(
        self,
        inputs: PathSource | Sequence[PathSource],
        output: PathSource | None = None,
        *,
        overwrite: bool = False,
        bit_rate: int | None = None,
        scheduler: str | None = None,
        on_result: ResultCallback | None = None,
        progress: FractionCallback | None = None,
        cancel_event: threading.Event | None = None,
    ) -> BatchResult:
        """Do what `streamguard protect` does. Each output is written whatever its verdict.

        The files share batches. A file's failure is its result's `error`, and does not stop the others. A repeated
        call for a directory or several files skips those that are protected. Cancelling keeps the complete outputs.

        Args:
            inputs: Files and directories.
            output: A file, or a directory for several inputs. The default is beside each input.
            scheduler: The address of a Dask scheduler whose workers share the file system. It excludes `cancel_event`.
            on_result: Receives each file's result as soon as it is complete, on the calling thread.
        """
        input_paths = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else list(map(Path, inputs))
        if not input_paths:
            raise UsageError("inputs is empty: expected at least one file or directory")
        return process_files(
            input_paths,
            resolve_output_paths(input_paths, None if output is None else Path(output)),
            self._renderer_factory if scheduler else self._load_renderer,
            self._operation,
            FileOptions(overwrite, bit_rate),
            scheduler=scheduler,
            default_profile=None if scheduler else self._load_default_profile(),  # A profile is a secret.
            on_result=on_result,
            progress=progress,
            cancel_event=cancel_event,
        )

    def _load_renderer(self) -> Renderer[Any]:
        if self._renderer is None:
            with MODEL_LOADING_LOCK:
                self._renderer = self._renderer or self._renderer_factory()
        return self._renderer

    def _load_default_profile(self) -> DefaultProfile | None:
        """Return the default profile if it can serve this job."""
        default_profile = self._default_profile
        if not (default_profile and default_profile.is_available):
            return None
        with MODEL_LOADING_LOCK:
            return default_profile if default_profile.renderer else None

    def _select_renderer(self, audio: Floats, sample_rate: int, on_chunk: Callable[[], None]) -> Renderer[Any]:
        default_profile = self._load_default_profile()
        if default_profile and default_profile.renderer and len(audio):
            recording = ArrayRecording.from_array("The array", audio, sample_rate)
            if default_profile.matches_recording(recording.name, recording.tracks, on_chunk):
                return default_profile.renderer
        return self._load_renderer()

    def _process_file(
        self,
        input_path: PathSource,
        output_path: PathSource | None,
        options: FileOptions,
        progress: FractionCallback | None,
        cancel_event: threading.Event | None,
    ) -> FileResult:
        input_paths = [Path(input_path)]
        if input_paths[0].is_dir():
            raise UsageError(f"{input_path} is a directory: use protect_files")
        output_paths = resolve_output_paths(input_paths, None if output_path is None else Path(output_path))
        batch = process_files(
            input_paths,
            output_paths,
            self._load_renderer,
            self._operation,
            options,
            default_profile=self._load_default_profile(),
            on_result=_raise_file_error,
            progress=progress,
            cancel_event=cancel_event,
        )
        return batch.results[0]


def _raise_file_error(result: FileResult) -> None:
    if result.error:
        raise result.error
