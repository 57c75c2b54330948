"""Generates one voice clone per trial, or reads precomputed clones."""

from dataclasses import dataclass
from pathlib import Path

from streamguard_kernels.jit import Floats

from streamguard.audio.reader import find_audio_files, read_mono
from streamguard.errors import AudioError, UsageError
from streamguard.research.conversion.factory import Cloner
from streamguard.research.evaluation.channels import TRANSFORMS
from streamguard.research.evaluation.corpus import read_optional_text
from streamguard.research.evaluation.disk_cache import compute_cache_key
from streamguard.research.evaluation.saved_audio import save_and_reload
from streamguard.research.evaluation.split import Clip, EvaluationSplit
from streamguard.runtime.parallel import map_ordered


@dataclass(frozen=True)
class Clone:
    speech: Floats  # mono at 16 kHz
    text: str  # the reference transcript; empty if unknown
    path: Path
    source_path: Path | None  # the utterance that supplied the content; None for a precomputed clone


@dataclass(frozen=True)
class CloneGenerator:
    """Writes clones under `output_directory`/clones, and reuses those that exist."""

    split: EvaluationSplit
    output_directory: Path
    seed: int
    worker_count: int

    def generate_clones(self, cloner: Cloner, condition: str, references: list[Floats], channel: str) -> list[Clone]:
        """Return one clone per trial.

        Args:
            cloner: The voice conversion model, or the directory of precomputed clones.
            condition: A preset name or "clean". It names the subdirectory of the clones.
            references: The reference audio of each trial, mono at 16 kHz.
            channel: Names the files. If it is in `TRANSFORMS`, that transform is applied to each reference.

        Raises:
            AudioError: If the cloner returns silence.
            UsageError: If a precomputed clone is missing.
        """
        if cloner.clone_directory:
            return self._read_precomputed_clones(cloner.clone_directory / condition)
        directory = self.output_directory / "clones" / cloner.name.replace(":", ".") / condition

        def generate_clone(job: tuple[Clip, Floats]) -> Clone:
            assert cloner.convert
            trial, reference = job
            source = self.split.select_source(trial, self.seed)
            cache_key = compute_cache_key(f"{cloner.name} {cloner.weights_digest} {channel}", reference, source.speech)
            path = directory / trial.relative_path.with_stem(f"{trial.relative_path.stem}-{channel}-{cache_key[:8]}")
            if path.exists():
                speech = read_mono(path)
            else:
                transform = TRANSFORMS.get(channel, TRANSFORMS["direct"])
                converted = cloner.convert(transform(reference), source.speech)
                if not converted.any():
                    raise AudioError(f"cloner {cloner.name} returned silence for {trial.utterance.path}")
                speech = save_and_reload(path, converted)
            return Clone(speech, source.utterance.text, path, source.utterance.path)

        jobs = zip(self.split.trials, references, strict=True)
        return list(map_ordered(generate_clone, jobs, self.worker_count if cloner.thread_safe else 1))

    def _read_precomputed_clones(self, directory: Path) -> list[Clone]:
        # A clone may have any audio suffix, so files are matched by their path with the trials' suffix.
        actual_paths = {path.with_suffix(".flac"): path for path in find_audio_files(directory)}
        expected_paths = [directory / trial.relative_path for trial in self.split.trials]
        if missing := [path for path in expected_paths if path not in actual_paths]:
            raise UsageError(f"{len(missing)} clones are missing, such as {missing[0]} (in any audio format)")
        paths = [actual_paths[path] for path in expected_paths]
        return [Clone(read_mono(path), read_optional_text(path.with_suffix(".txt")), path, None) for path in paths]
