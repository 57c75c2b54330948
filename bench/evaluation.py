"""The metrics of `streamguard evaluate`, for audio that a script has processed itself."""

from dataclasses import dataclass

import torch

from bench.common import DISK_CACHE, OUTPUT_DIRECTORY, get_corpus_directory
from streamguard.research.evaluation.asr_mos import AsrMosEvaluator
from streamguard.research.evaluation.clone_generator import CloneGenerator
from streamguard.research.evaluation.corpus import read_corpus
from streamguard.research.evaluation.results_builder import ResultsBuilder
from streamguard.research.evaluation.split import build_split
from streamguard.research.evaluation.verification_evaluator import VerificationEvaluator
from streamguard.runtime.hub_models import WAV2VEC2, WHISPER, HubModel
from streamguard.runtime.parallel import get_cpu_count

ASR_MODELS = {"whisper-base": WHISPER, "wav2vec2": WAV2VEC2}


@dataclass(frozen=True)
class SingleModelAsrMosEvaluator(AsrMosEvaluator):
    """Transcribes with `fixed_asr_model`, whichever model the caller requests."""

    fixed_asr_model: HubModel

    def transcribe_clips(self, clips, asr_model=None):
        return super().transcribe_clips(clips, self.fixed_asr_model)


def add_asr_model_option(parser):
    parser.add_argument("--asr-model", choices=ASR_MODELS, default="whisper-base", help="the model of CER and WER")


def read_evaluation_split(speaker_names=()):
    """Return the test set. The trials of `speaker_names` are measured, or all trials if it is empty."""
    return build_split(read_corpus(get_corpus_directory()), speaker_names)


def create_results_builder(split, evaluation_encoders, asr_mos_evaluator=None):
    """Return a `ResultsBuilder` that shares its cache with `streamguard evaluate -o out`.

    Limits torch to one thread, because the builder runs one clip on each core.
    """
    torch.set_num_threads(1)
    verifier = VerificationEvaluator(split, evaluation_encoders, DISK_CACHE)
    clone_generator = CloneGenerator(split, OUTPUT_DIRECTORY, seed=0, worker_count=get_cpu_count())
    return ResultsBuilder(verifier, clone_generator, asr_mos_evaluator)


def print_results(results):
    print("\n".join(table.to_markdown() for table in results.tables), flush=True)
