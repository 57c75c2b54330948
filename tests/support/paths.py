"""Paths of the repository files that tests read."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
SAMPLE_PATH = REPOSITORY_ROOT / "examples" / "sample.flac"
STORED_PROFILE_PATH = REPOSITORY_ROOT / "tests" / "stored" / "format-1.sgp"
