"""Evaluate fixed pitch and formant shifts: the baseline for presets that must transfer to held-out encoders."""

import argparse

from bench.common import DISK_CACHE, add_encoders_option, load_named_encoders
from bench.evaluation import create_results_builder, print_results, read_evaluation_split
from streamguard.research.evaluation.asr_mos import AsrMosEvaluator
from streamguard.research.evaluation.preset_runner import ProtectedSet
from streamguard.research.evaluation.verification_evaluator import ConditionAudio
from streamguard.research.evaluation.voice_shifts import shift_voice

DEFAULT_SHIFTS = ["1.01,1.01", "1,1.1", "1,1.2", "1.2,1.2"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shifts", nargs="*", default=DEFAULT_SHIFTS, metavar="PITCH,FORMANTS", help="frequency ratios")
    parser.add_argument("--listening", action="store_true", help="add the ASR and MOS metrics, as in `evaluate`")
    add_encoders_option(parser, "evaluation encoders")
    arguments = parser.parse_args()
    split = read_evaluation_split()
    asr_mos_evaluator = AsrMosEvaluator(DISK_CACHE, "cpu") if arguments.listening else None
    results = create_results_builder(split, load_named_encoders(arguments.encoders), asr_mos_evaluator)
    for shift in arguments.shifts:
        pitch_ratio, formant_ratio = map(float, shift.split(","))
        clips = [shift_voice(trial.speech, pitch_ratio, formant_ratio) for trial in split.trials]
        shifted = ProtectedSet(f"pitch ×{pitch_ratio:g}, formants ×{formant_ratio:g}", ConditionAudio(clips), [])
        results.add_quality(shifted)
        results.add_channels(shifted, ["direct"], noise_control=False)
    print_results(results)


if __name__ == "__main__":
    main()
