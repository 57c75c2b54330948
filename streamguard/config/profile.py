"""A speaker's profile: a ZIP archive of their guard network and their enrollment embeddings."""

import io
import json
import math
import os
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import Field, ValidationError, field_validator

from streamguard.config.constants import WARP_FREQUENCIES_HZ
from streamguard.config.preset import MAX_EXTRA_MARGIN_DB, GuardPreset
from streamguard.config.yaml_loader import Settings, format_validation_error
from streamguard.errors import ProfileError, UsageError
from streamguard.runtime.atomic_write import write_atomically

PROFILE_FORMAT = 2
_MANIFEST_MEMBER = "profile.json"
_GUARD_MEMBER, _LOOKAHEAD_MEMBER = "guard.onnx", "lookahead.onnx"
_MAX_PROFILE_BYTES = 16 << 20  # Of the archive, and of each decompressed graph.
_MAX_MANIFEST_BYTES = 1 << 20
_ARCHIVE_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, KeyError, OverflowError, RuntimeError, TypeError, ValueError
_ENROLL_ADVICE = "Create one with `streamguard enroll`"
_SHIFTED_ENROLL_ADVICE = "Create one with `streamguard enroll --preset shifted`"
_WARP_LENGTH = len(WARP_FREQUENCIES_HZ)
_Warp = Annotated[
    tuple[Annotated[float, Field(ge=0.5, le=2)], ...], Field(min_length=_WARP_LENGTH, max_length=_WARP_LENGTH)
]


class EnrolledEncoder(Settings):
    """A target encoder of the guard, with its calibration and the speaker's enrollment embedding."""

    name: str
    source: str  # A catalog name or an absolute path.
    weights_digest: Annotated[str, Field(alias="weights")]  # SHA-256, or the revision that pins the weights.
    embedding: tuple[float, ...] = Field(min_length=1)
    threshold: float
    nontarget_mean: Annotated[float, Field(alias="stranger")]
    protected: bool  # Whether the guard protected the held-out enrollment speech.

    @field_validator("embedding")
    @classmethod
    def _validate_norm(cls, embedding: tuple[float, ...]) -> tuple[float, ...]:
        """Scores are dot products, so with a shorter vector unprotected speech would score below the threshold."""
        norm = math.hypot(*embedding)
        if abs(norm - 1) > 0.01:
            raise ValueError(f"must be a unit vector, but has norm {norm:.3g}")
        return embedding


class GuardSettings(Settings):
    """What a guard was trained with, apart from its preset. The defaults are those of format 1."""

    extra_margin_db: float = Field(default=0, ge=0, le=MAX_EXTRA_MARGIN_DB)  # Added to the preset's `margin_db`.
    file_gain_scale: float = Field(default=1, gt=0, le=10)
    warp: _Warp | None = None  # The formant ratios that precede a shifted guard.


class Manifest(Settings):
    """The content of profile.json."""

    format: Literal[1, 2]
    encoders: tuple[EnrolledEncoder, ...] = Field(min_length=1)
    guard: GuardSettings = GuardSettings()


@dataclass(frozen=True)
class Profile:
    """The result of enrollment.

    Attributes:
        guard_graph: The serialized ONNX graph of the guard network.
        lookahead_graph: That of the corrections for files. Format 1 has none.
    """

    encoders: tuple[EnrolledEncoder, ...]
    guard_graph: bytes
    lookahead_graph: bytes | None = None
    settings: GuardSettings = field(default_factory=GuardSettings)

    def save(self, path: Path) -> None:
        """Write the profile atomically, readable only by its owner."""
        manifest = Manifest(format=2, encoders=self.encoders, guard=self.settings)
        with write_atomically(path, private=True) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
            archive.writestr(_MANIFEST_MEMBER, manifest.model_dump_json())
            archive.writestr(_GUARD_MEMBER, self.guard_graph)
            if self.lookahead_graph:
                archive.writestr(_LOOKAHEAD_MEMBER, self.lookahead_graph)

    def serialize_guard(self) -> bytes:
        """Return everything that determines the guard's output, for cache keys."""
        if self.settings == GuardSettings() and not self.lookahead_graph:
            return self.guard_graph  # Stored completion records hash this.
        return self.guard_graph + (self.lookahead_graph or b"") + self.settings.model_dump_json().encode()

    def format_coverage(self) -> str:
        """Return a summary of the encoders against which enrollment succeeded and failed."""
        names_by_label = {
            "Trained against": [encoder.name for encoder in self.encoders if encoder.protected],
            "NOT PROTECTED at enrolment against": [encoder.name for encoder in self.encoders if not encoder.protected],
        }
        return " ".join(f"{label} {', '.join(names)}." for label, names in names_by_label.items() if names)


ProfileSource = Profile | str | os.PathLike[str] | bytes | bytearray | memoryview | None


def get_default_profile_path(*, shifted: bool = False) -> Path:
    """Return $STREAMGUARD_PROFILE, or default.sgp in the user's data directory. `shifted` gives NAME.shifted.sgp."""
    path = Path(os.environ.get("STREAMGUARD_PROFILE") or platformdirs.user_data_path("streamguard") / "default.sgp")
    return path.parent / f"{path.stem}.shifted.sgp" if shifted else path


def load_preset_profile(source: ProfileSource, preset: GuardPreset) -> Profile:
    """Call `load_profile`, with the default profile of `preset`. A shifted preset requires a shifted profile."""
    if not preset.is_shifted:
        return load_profile(source)
    default_path = get_default_profile_path(shifted=True)
    if source is None and not default_path.exists():
        raise ProfileError(f"no shifted profile at {default_path}. {_SHIFTED_ENROLL_ADVICE}")
    profile = load_profile(default_path if source is None else source)
    if profile.settings.warp is None:
        raise ProfileError(f"the preset {preset.name} requires a shifted profile. {_SHIFTED_ENROLL_ADVICE}")
    return profile


def is_profile(path: Path) -> bool:
    """Return whether `path` has a profile's suffix or is a ZIP archive. The content is not validated."""
    return path.suffix.lower() == ".sgp" or zipfile.is_zipfile(path)


def load_profile(source: ProfileSource = None) -> Profile:
    """Load a profile.

    Args:
        source: A path, the content of a profile file as bytes, None for the user's default profile, or a profile,
            which is returned unchanged.

    Raises:
        ProfileError: The file is missing, corrupt, too large or in a newer format.
        UsageError: `source` has another type.
    """
    if isinstance(source, Profile):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse_profile(bytes(source), "the content of the profile argument")
    if not isinstance(source, str | os.PathLike | None):
        raise UsageError(f"profile must be a path or the bytes of a profile file, got {type(source).__name__}")
    path = get_default_profile_path() if source is None else Path(source)
    try:
        if not path.is_file():
            raise ProfileError(f"no profile at {path}. {_ENROLL_ADVICE}")
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, _MAX_PROFILE_BYTES + 1))
    except OSError as error:
        raise ProfileError(f"cannot read the profile {path}: {error.strerror}") from error
    return _parse_profile(content, str(path))


def _parse_profile(content: bytes, label: str) -> Profile:
    """Return the profile in the archive `content`. `label` names it in error messages."""
    try:
        return _read_archive(content, label)
    except _ARCHIVE_ERRORS as error:
        reason = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise ProfileError(f"{label} is damaged or is not a profile ({reason}). {_ENROLL_ADVICE}") from error


def _read_archive(content: bytes, label: str) -> Profile:
    if len(content) > _MAX_PROFILE_BYTES:
        raise ValueError(f"the file exceeds {_MAX_PROFILE_BYTES >> 20} MiB")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        values = json.loads(_read_member(archive, _MANIFEST_MEMBER, _MAX_MANIFEST_BYTES))
        if values["format"] > PROFILE_FORMAT:
            raise ProfileError(f"{label} has format {values['format']}, from a newer streamguard: upgrade streamguard")
        manifest = Manifest.model_validate(values, by_name=False)
        guard_graph, lookahead_graph = _read_member(archive, _GUARD_MEMBER, _MAX_PROFILE_BYTES), None
        if _LOOKAHEAD_MEMBER in archive.namelist():
            lookahead_graph = _read_member(archive, _LOOKAHEAD_MEMBER, _MAX_PROFILE_BYTES)
        return Profile(manifest.encoders, guard_graph, lookahead_graph, manifest.guard)


def _read_member(archive: zipfile.ZipFile, name: str, max_bytes: int) -> bytes:
    member = archive.getinfo(name)
    if member.file_size > max_bytes:
        raise ValueError(f"{name} exceeds {max_bytes >> 20} MiB")
    # The declared size may be false. zipfile bounds decompression only for Deflate, and only if `read` gets a size.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} has compression method {member.compress_type}, expected none or Deflate")
    with archive.open(member) as file:
        return file.read(max_bytes)
