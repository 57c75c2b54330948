"""Synthesize the bundled sample and the calibration cohort. Requires espeak-ng.

All three Piper voices were trained on public-domain recordings (LJ Speech and LibriVox).
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr

from streamguard.config.constants import DATA_DIRECTORY, ENCODER_SAMPLE_RATE
from streamguard.runtime.downloads import download_hub_file, limit_hub_timeouts
from streamguard.runtime.onnx_sessions import open_session

PIPER_REPOSITORY = "rhasspy/piper-voices"
SPEECH_RMS, PAUSE_LENGTH = 0.06, 3000
VOICE_FILES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
SAMPLE_SENTENCES = [
    "This voice belongs to nobody, because a computer made it up.",
    "When the recording has been protected, it should sound just the same to you.",
    "A machine that copies voices will hear somebody else.",
]
COHORT_SENTENCES = [
    "The ferry left at six, while the harbour was still full of fog and shouting gulls.",
    "She measured the flour twice, then judged the rest of the recipe by eye.",
    "Nobody on the council could explain why the old bridge had been painted yellow.",
    "Bring a thick jacket, a good map, and enough water for the whole afternoon.",
]


def convert_to_phoneme_ids(sentence, voice_config):
    """Return Piper's input: a start symbol and the phonemes, each followed by a blank, and an end symbol."""
    command = ["espeak-ng", "-q", "--ipa", "-v", voice_config["espeak"]["voice"], sentence]
    clauses = subprocess.check_output(command, text=True).strip().splitlines()
    id_map = voice_config["phoneme_id_map"]
    symbols = [symbol for symbol in "^" + ", ".join(clauses) + "." if symbol in id_map]
    return [phoneme_id for symbol in symbols for phoneme_id in id_map[symbol] + id_map["_"]] + id_map["$"]


def synthesize_sentence(voice_name, sentence):
    """Return a mono waveform at `SPEECH_RMS`, and its sample rate."""
    limit_hub_timeouts()
    model_path = download_hub_file(PIPER_REPOSITORY, "main", VOICE_FILES[voice_name])
    config_path = download_hub_file(PIPER_REPOSITORY, "main", f"{VOICE_FILES[voice_name]}.json")
    voice_config = json.loads(config_path.read_text())
    phoneme_ids = convert_to_phoneme_ids(sentence, voice_config)
    scales = [voice_config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
    inputs = {"input": [phoneme_ids], "input_lengths": [len(phoneme_ids)], "scales": np.float32(scales)}
    waveform = open_session(model_path, gpu=False).run(None, inputs)[0].reshape(-1)
    return waveform * SPEECH_RMS / waveform.std(), voice_config["audio"]["sample_rate"]


def write_sample(path, sentences):
    waveforms, sample_rates = zip(*(synthesize_sentence("ljspeech", sentence) for sentence in sentences), strict=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate([np.pad(waveform, PAUSE_LENGTH) for waveform in waveforms]), sample_rates[0])


def write_cohort_voice(directory, voice_name, sentences):
    waveforms = [soxr.resample(*synthesize_sentence(voice_name, text), ENCODER_SAMPLE_RATE) for text in sentences]
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{voice_name}.opus"
    soundfile.write(path, np.concatenate(waveforms), ENCODER_SAMPLE_RATE, "OPUS", format="OGG")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=Path, default=Path("examples/sample.flac"), help="output path of the sample")
    parser.add_argument("--cohort", type=Path, default=DATA_DIRECTORY / "cohort", help="output directory of the cohort")
    parser.add_argument("--voices", nargs="+", choices=VOICE_FILES, default=list(VOICE_FILES), help="cohort voices")
    parser.add_argument("--sentences", type=int, help="maximum number of sentences per file (default: all)")
    arguments = parser.parse_args()
    write_sample(arguments.sample, SAMPLE_SENTENCES[: arguments.sentences])
    for voice_name in arguments.voices:
        write_cohort_voice(arguments.cohort, voice_name, COHORT_SENTENCES[: arguments.sentences])


if __name__ == "__main__":
    main()
