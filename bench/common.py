"""Corpus access, encoder options and table output for all scripts. Importing this module does not import torch."""

import os
import platform
import sys
from itertools import chain
from pathlib import Path

import numpy as np

from streamguard.audio.reader import read_mono
from streamguard.encoders.loading import load_encoder
from streamguard.research.evaluation.corpus import group_by_speaker, read_corpus, read_table
from streamguard.research.evaluation.disk_cache import DiskCache
from streamguard.runtime.parallel import get_cpu_count
from tests.support.reference_models import export_reference_campplus
from tests.support.speakers import TUNING_SPEAKERS

OUTPUT_DIRECTORY = Path("out")
DISK_CACHE = DiskCache(OUTPUT_DIRECTORY / "cache", get_cpu_count())
STREAMGUARD_COMMAND = (sys.executable, "-m", "streamguard")
COMPLETED_EXIT_CODES = (0, 3)  # 3 means that the command completed, but an encoder still accepts the output.
CAMPPLUS_TEST_NAME = "campplus-test"


def get_corpus_directory():
    """Return the directory in `STREAMGUARD_CORPUS`, or exit if that variable is not set."""
    if "STREAMGUARD_CORPUS" not in os.environ:
        raise SystemExit("STREAMGUARD_CORPUS is not set: set it to a directory that contains a manifest.tsv")
    return Path(os.environ["STREAMGUARD_CORPUS"])


def read_manifest_rows():
    """Return the rows of the corpus manifest, including the `label` column (sex or emotion)."""
    return read_table(get_corpus_directory() / "manifest.tsv", quoted=False)


def read_speakers(split_name):
    """Return the utterances of a corpus split, by speaker name."""
    return group_by_speaker(read_corpus(get_corpus_directory(), split_name))


def read_training_speakers():
    """Return the utterances of the training split by speaker name, without `TUNING_SPEAKERS`."""
    return {name: utterances for name, utterances in read_speakers("train").items() if name not in TUNING_SPEAKERS}


def concatenate_utterances(utterances):
    """Return the utterances as one mono waveform at 16 kHz."""
    return np.concatenate([read_mono(utterance.path) for utterance in utterances])


def read_training_speech(max_file_count=None):
    """Return (name, waveform) for each training speaker, from at most `max_file_count` of their files."""
    speakers = read_training_speakers()
    return [(name, concatenate_utterances(utterances[:max_file_count])) for name, utterances in speakers.items()]


def add_encoders_option(parser, role, default=("ge2e", CAMPPLUS_TEST_NAME)):
    """Add `--encoders` to `parser`. `role` begins its help text."""
    help_text = f"{role}: names, paths or {CAMPPLUS_TEST_NAME} (default: {' '.join(default)})"
    parser.add_argument("--encoders", nargs="+", default=list(default), metavar="ENCODER", help=help_text)


def resolve_encoder_source(name):
    """Return what `--encoder` accepts for `name`: the path of the Chinese-English CAM++, or else `name` itself."""
    return str(export_reference_campplus()) if name == CAMPPLUS_TEST_NAME else name


def load_named_encoders(names):
    return [load_encoder(resolve_encoder_source(name)) for name in names]


def build_encoder_arguments(names):
    """Return the `--encoder` arguments of a streamguard command."""
    return [argument for name in names for argument in ("--encoder", resolve_encoder_source(name))]


def override_preset(preset, section_name, **field_values):
    """Return a copy of `preset` with `field_values` replaced in the section `section_name`."""
    section = getattr(preset, section_name).model_copy(update=field_values)
    return preset.model_copy(update={section_name: section})


def describe_hardware():
    import torch

    capabilities = torch.cpu.get_capabilities()
    cpu_name = capabilities.get("cpu_name", platform.machine())
    bf16_support = "with" if capabilities.get("avx512_bf16") else "without"
    return f"{get_cpu_count()} cores of an {cpu_name} {bf16_support} bfloat16"


def print_table(headings, rows):
    """Print a Markdown table. If `rows` is a generator, each row appears as soon as it is computed."""
    for row in chain([headings, ["---"] * len(headings)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
