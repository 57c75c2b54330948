"""Reproduce Tables 1 and 2 and Figures 3 and 4 of the Voice Guard paper, with `balanced` as a further method.

The default size needs a GPU. Trials are cropped to 3 s, and the reference text of each is the ASR transcript of the
clean crop. An interrupted run resumes.
"""

import argparse
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bench.common import DISK_CACHE, OUTPUT_DIRECTORY, describe_hardware, print_table
from bench.evaluation import (
    ASR_MODELS,
    SingleModelAsrMosEvaluator,
    add_asr_model_option,
    create_results_builder,
    read_evaluation_split,
)
from bench.papers.voice_guard.figures import plot_sweeps
from bench.papers.voice_guard.methods import MEL_METHODS, MEL_STEP_COUNT, METHODS, DefenseConfig, DefenseRunner
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import load_preset
from streamguard.encoders.loading import load_encoder
from streamguard.research.conversion.factory import load_cloner
from streamguard.research.evaluation.preset_runner import ProtectedSet
from streamguard.research.evaluation.verification_evaluator import ConditionAudio
from streamguard.runtime.parallel import retain_freed_memory
from streamguard.runtime.torch_device import choose_device
from streamguard.scoring.quality import compute_pesq

CONVERTER_NAMES = ("adain-vc", "vqmivc")
SWEPT_METHODS = (*MEL_METHODS, "VG")
CLIP_S = 3


class ExperimentSize(NamedTuple):
    trial_count: int
    epsilon_scales: tuple[float, ...]  # of the figures
    sweep_step_divisor: int


SIZES = {
    "full": ExperimentSize(160, (0.25, 0.5, 1, 2, 4, 8), 1),
    "small": ExperimentSize(10, (0.33, 1, 3), 10),
}


class CloneMetrics(NamedTuple):
    verification_row: dict[str, str]  # by speaker verification alone, as in Table 1
    strict_row: dict[str, str]  # with the ASR and MOS conditions, as in Table 2
    records: list[dict]  # one per trial


def crop_and_interleave_trials(trials):
    """Return the trials of at least `CLIP_S`, cropped to that, in a random order that cycles through the speakers."""
    length = CLIP_S * ENCODER_SAMPLE_RATE
    crops = [replace(trial, speech=trial.speech[:length]) for trial in trials if len(trial.speech) >= length]
    speaker_counts, ranks = Counter(), []
    for crop in crops:
        ranks.append(speaker_counts[crop.speaker_index])
        speaker_counts[crop.speaker_index] += 1
    order = np.lexsort([np.random.default_rng(0).permutation(len(crops)), ranks])
    return [crops[index] for index in order]


def select_trials(trial_count, cloners, evaluation_encoder):
    """Return a split of up to `trial_count` trials. As in the paper, every converter must clone a clean trial."""
    full_split = read_evaluation_split()
    crops = crop_and_interleave_trials(full_split.trials)

    def restrict_split(trials):
        return replace(full_split, trials=trials, unmeasured_trials=[crop for crop in crops if crop not in trials])

    selected = []
    for crop in crops:
        results = create_results_builder(restrict_split([crop]), [evaluation_encoder])
        for cloner in cloners:
            results.add_clones(ProtectedSet("clean", ConditionAudio([crop.speech]), []), cloner, [])
        if all(record["counted"] for record in results.records):
            selected.append(crop)
        if len(selected) == trial_count:
            break
    if not selected:
        raise SystemExit(f"none of the {len(crops)} trials has a clean clone that is identified as its speaker")
    return restrict_split(selected)


def attach_transcripts(split, asr_mos_evaluator):
    """Return `split` with ASR transcripts as the texts of its trials and their sources, and no other texts."""
    clips = split.trials + [split.select_source(trial, 0) for trial in split.trials]
    transcripts = asr_mos_evaluator.transcribe_clips([clip.speech for clip in clips])
    texts = dict(zip(clips, transcripts, strict=True))

    def replace_texts(trials):
        return [replace(trial, utterance=replace(trial.utterance, text=texts.get(trial, ""))) for trial in trials]

    return replace(split, trials=replace_texts(split.trials), unmeasured_trials=replace_texts(split.unmeasured_trials))


def evaluate_clones(split, evaluation_encoder, cloner, protected_clips, asr_mos_evaluator):
    results = create_results_builder(split, [evaluation_encoder], asr_mos_evaluator)
    results.add_clones(ProtectedSet("paper", ConditionAudio(protected_clips), []), cloner, [])
    verification_table, strict_table = results.tables
    return CloneMetrics(verification_table.rows[0], strict_table.rows[0], results.records)


def format_model_label(target_name, attacker_name):
    return target_name if target_name == attacker_name else f"{target_name} to {attacker_name}"


def print_table_1(metrics):
    """`metrics` maps (target converter, attacking converter, method) to `CloneMetrics`. White-box rows come first."""
    strict_columns = ("MCD", "Identified", "DNSMOS", "CER", "WER")
    white_box_rows, transfer_rows = [], []
    for (target_name, attacker_name, method), (verification_row, strict_row, _) in metrics.items():
        row = [format_model_label(target_name, attacker_name), method]
        row += [verification_row["Eq. 11"], verification_row["Stopped"], *map(strict_row.get, strict_columns)]
        (white_box_rows if target_name == attacker_name else transfer_rows).append(row)
    headings = ["Model", "Method", "Defend", "Stopped", "MCD", "ASV", "DNSMOS", "CER", "WER"]
    print_table(headings, white_box_rows + sorted(transfer_rows, key=lambda row: row[0]))


def print_table_2(metrics, primary_name):
    columns = ("Clean clones that work", "Eq. 9", "Stopped", "Eq. 11")
    rows = [
        [format_model_label(target_name, attacker_name), method, *map(clone_metrics.strict_row.get, columns)]
        for (target_name, attacker_name, method), clone_metrics in metrics.items()
        if target_name == primary_name
    ]
    print_table(["Model", "Method", "Counted trials", "Eq. 9", "Eq. 10", "Defend"], rows)


def print_cost_table(defenses, clean_clips):
    """`defenses` maps (target converter, method) to `DefenseResult`."""
    rows = []
    for (target_name, method), (clips, elapsed_s) in defenses.items():
        pesq = np.mean(list(map(compute_pesq, clean_clips, clips)))
        rtf = elapsed_s / CLIP_S / len(clips)
        voice_guard = defenses.get((target_name, "VG"))
        speedup = f"{voice_guard.elapsed_s / elapsed_s:,.1f}×" if voice_guard else ""
        rows.append([target_name, method, f"{pesq:.2f}", f"{rtf:.3g}", speedup])
    print_table(["Model", "Method", "PESQ", "RTF", "Speedup over VG"], rows)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="full", help="small is for a CPU")
    parser.add_argument("--trials", type=int, help="trials per row (default: by --size)")
    parser.add_argument("--epsilon-scales", nargs="+", type=float, help="multiples of ε to plot (default: by --size)")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument(
        "--converters",
        nargs="+",
        choices=CONVERTER_NAMES,
        default=CONVERTER_NAMES,
        help="Table 2 and the figures target the first",
    )
    parser.add_argument("--voice-guard-preset", default="voiceguard", help="the settings of VG and the baselines")
    parser.add_argument("--optimizer-preset", default="balanced", help="the preset of the method `balanced`")
    parser.add_argument("--mel-steps", type=int, default=MEL_STEP_COUNT, help="steps of the mel-domain baselines")
    add_asr_model_option(parser)
    parser.add_argument("--figure", type=Path, default=OUTPUT_DIRECTORY / "voice-guard.png", help="path of the figures")
    parser.add_argument(
        "--only", choices=CONVERTER_NAMES, help="only fill the cache for this converter, to run several in parallel"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    retain_freed_memory()
    size, device = SIZES[arguments.size], choose_device("auto")
    config = DefenseConfig(
        load_preset(arguments.voice_guard_preset), load_preset(arguments.optimizer_preset), arguments.mel_steps
    )
    evaluation_encoder = load_encoder("ge2e")
    cloners = {name: load_cloner(name, device) for name in arguments.converters}
    thread_count = torch.get_num_threads()
    split = select_trials(arguments.trials or size.trial_count, cloners.values(), evaluation_encoder)
    asr_mos_evaluator = SingleModelAsrMosEvaluator(DISK_CACHE, device.type, ASR_MODELS[arguments.asr_model])
    split = attach_transcripts(split, asr_mos_evaluator)
    torch.set_num_threads(thread_count)  # `create_results_builder` has set it to 1.

    clips = [trial.speech for trial in split.trials]
    sources = [split.select_source(trial, 0).speech for trial in split.trials]
    runners = {
        name: DefenseRunner(cloner, load_encoder(name), clips, sources, device)
        for name, cloner in cloners.items()
        if arguments.only in (None, name)
    }
    defenses = {
        (name, method): runners[name].run_method(method, config) for name, method in product(runners, arguments.methods)
    }
    if arguments.only:
        return
    primary_name = arguments.converters[0]
    swept_methods = [method for method in arguments.methods if method in SWEPT_METHODS]
    sweeps = {
        (method, scale): runners[primary_name].run_method(
            method, config.scale_for_sweep(scale, size.sweep_step_divisor)
        )
        for method, scale in product(swept_methods, arguments.epsilon_scales or size.epsilon_scales)
    }

    def evaluate_defense(attacker_name, defense):
        return evaluate_clones(split, evaluation_encoder, cloners[attacker_name], defense.clips, asr_mos_evaluator)

    speaker_count = len({trial.speaker_index for trial in split.trials})
    print(f"{describe_hardware()}, {device}: {len(clips)} trials of {speaker_count} speakers\n")
    metrics = {
        (target_name, attacker_name, method): evaluate_defense(attacker_name, defense)
        for attacker_name in cloners
        for (target_name, method), defense in defenses.items()
        if method != "rec" or target_name == attacker_name
    }
    print_table_1(metrics)
    print_table_2(metrics, primary_name)
    print_cost_table(defenses, clips)
    sweep_records = {key: evaluate_defense(primary_name, defense).records for key, defense in sweeps.items()}
    plot_sweeps(sweep_records, arguments.figure)


if __name__ == "__main__":
    main()
