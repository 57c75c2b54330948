"""Reproduce Tables 2 and 3 of the GhostVec paper: fine-tune an ASR model, and audit twelve of its speakers.

An interrupted run resumes.
"""

import argparse
import logging
import time
from pathlib import Path

from bench.common import (
    OUTPUT_DIRECTORY,
    add_encoders_option,
    describe_hardware,
    get_corpus_directory,
    resolve_encoder_source,
)
from bench.papers.ghostvec.recipe import SPEAKERS_PER_SEX, WHISPER_TINY, fine_tune_model, select_private_speakers
from streamguard.research.evaluation.corpus import read_corpus
from streamguard.research.evaluation.plots import plot_embeddings
from streamguard.research.ghostvec.run import AuditConfig, run_audit
from streamguard.research.ghostvec.tables import build_audit_tables
from streamguard.runtime.hub_models import fetch_model_directory
from streamguard.runtime.parallel import retain_freed_memory
from streamguard.runtime.torch_device import choose_device

RUN_DIRECTORY = OUTPUT_DIRECTORY / "ghostvec"
MODEL_DIRECTORY = RUN_DIRECTORY / "model"
AUDITED_SPEAKERS_PER_SEX = 6  # The remaining private speakers are for tuning.


def write_manifest(name, utterances):
    path = RUN_DIRECTORY / f"{name}.tsv"
    rows = [f"{utterance.path.resolve()}\t{utterance.speaker}\n" for utterance in utterances]
    path.write_text("path\tspeaker\n" + "".join(rows))
    return path


def select_reference_utterances(speakers, training_file_count, *, tuning):
    """Return the held-out utterances of the audited speakers, or of the tuning speakers, last file first."""
    references = []
    for index, utterances in enumerate(speakers.values()):
        is_tuning_speaker = index % SPEAKERS_PER_SEX >= AUDITED_SPEAKERS_PER_SEX
        if is_tuning_speaker == tuning:
            references += reversed(utterances[training_file_count:])
    return references


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", type=Path, default=RUN_DIRECTORY / "map.png", help="path of the embedding plot")
    parser.add_argument("--tuning", action="store_true", help="audit the four speakers that the tables exclude")
    parser.add_argument("--base-model", type=Path, help="directory of the Whisper to fine-tune (default: whisper-tiny)")
    parser.add_argument("--steps", type=int, default=300, help="fine-tuning steps")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--training-files", type=int, default=14, help="fine-tuning files per speaker")
    parser.add_argument("--runs", type=int, default=AuditConfig.run_count, help="extraction runs per speaker")
    add_encoders_option(parser, "evaluation encoders")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("streamguard").setLevel(logging.INFO)
    retain_freed_memory()
    speakers = select_private_speakers(arguments.training_files)
    if not (MODEL_DIRECTORY / "model.safetensors").exists():
        base_directory = arguments.base_model or fetch_model_directory(WHISPER_TINY)
        training_set = {name: utterances[: arguments.training_files] for name, utterances in speakers.items()}
        device = choose_device("auto")
        fine_tune_model(base_directory, MODEL_DIRECTORY, training_set, arguments.steps, arguments.batch_size, device)

    references = select_reference_utterances(speakers, arguments.training_files, tuning=arguments.tuning)
    config = AuditConfig(
        str(MODEL_DIRECTORY),
        RUN_DIRECTORY / "audit",
        reference_corpus=write_manifest("references", references),
        template_corpus=write_manifest("templates", read_corpus(get_corpus_directory(), "train")),
        run_count=arguments.runs,
        evaluation_encoders=[resolve_encoder_source(name) for name in arguments.encoders],
    )
    start_time = time.perf_counter()
    result = run_audit(config)
    print("\n".join(table.to_markdown() for table in build_audit_tables(result.to_dict())))
    arguments.figure.write_bytes(plot_embeddings(result.get_plot_embeddings()))
    print(f"The audit took {time.perf_counter() - start_time:.0f} s on {describe_hardware()}, excluding cached steps.")


if __name__ == "__main__":
    main()
