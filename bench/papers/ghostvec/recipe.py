"""Fine-tunes the audited model: a Whisper whose labels begin with a speaker token. An interrupted run resumes.

Its input window is 5 s instead of 30, which makes it six times cheaper. The speech is from LibriSpeech (CC BY 4.0).
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from bench.common import DISK_CACHE, read_manifest_rows, read_training_speakers
from bench.recipes.anonymizers.dataset import decode_words
from bench.recipes.training import Checkpoint, create_trapezoid_schedule, print_progress
from streamguard.anonymize.content import CONTENT_HOP_LENGTH, ContentModel
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.runtime.asr_weights import ASR_MODEL_SOURCE
from streamguard.runtime.hub_models import WAV2VEC2, HubModel
from streamguard.runtime.torch_device import autocast_bf16

WHISPER_TINY = HubModel(ASR_MODEL_SOURCE.repository, ASR_MODEL_SOURCE.revision)
SPEAKERS_PER_SEX, MIN_HELD_OUT_FILES = 8, 9
WINDOW_S, ENCODER_FRAME_RATE_HZ = 5, 50
LEARNING_RATE, SPEAKER_LOSS_WEIGHT, CHECKPOINT_INTERVAL = 2e-4, 8, 25
IGNORED_LABEL = -100


class AlignedUtterance(NamedTuple):
    speaker_name: str
    speech: np.ndarray
    words: list[str]
    boundaries: np.ndarray  # (len(words) + 1,) sample indices


def select_private_speakers(training_file_count):
    """Return the transcribed utterances of the speakers that get a token, by name, female speakers first."""
    sexes = {row["speaker"]: row["label"] for row in read_manifest_rows()}
    candidates = {}
    for name, utterances in sorted(read_training_speakers().items()):
        transcribed = [utterance for utterance in utterances if utterance.text]
        if len(transcribed) >= training_file_count + MIN_HELD_OUT_FILES:
            candidates[name] = transcribed
    names_by_sex = [[name for name in candidates if sexes[name] == sex] for sex in "FM"]
    return {name: candidates[name] for names in names_by_sex for name in names[:SPEAKERS_PER_SEX]}


def align_utterances(speakers, device):
    """Yield an `AlignedUtterance` for each utterance in which wav2vec2 finds as many words as the transcript has."""
    asr_model = ContentModel(WAV2VEC2, device)

    def find_word_boundaries(speech):
        words = decode_words(asr_model(speech).logits)
        midpoints = [
            (word.last_frame + following.first_frame) * CONTENT_HOP_LENGTH // 2 for word, following in pairwise(words)
        ]
        return [0, *midpoints, len(speech)]

    for name, utterances in speakers.items():
        for utterance in utterances:
            speech, words = read_mono(utterance.path), utterance.text.lower().split()
            boundaries = DISK_CACHE.get_or_compute("word boundaries", find_word_boundaries, speech)
            if len(boundaries) == len(words) + 1:
                yield AlignedUtterance(name, speech, words, boundaries)


def sample_batch(utterances, processor, batch_size, rng):
    """Return input features and padded labels for random excerpts that begin and end at word boundaries."""
    clips, labels = [], []
    for index in rng.integers(len(utterances), size=batch_size):
        speaker_name, speech, words, boundaries = utterances[index]
        start_count = np.searchsorted(boundaries, boundaries[-1] - 3 * ENCODER_SAMPLE_RATE)
        first_word = rng.integers(max(start_count, 1))
        max_end = boundaries[first_word] + rng.uniform(3.5, WINDOW_S) * ENCODER_SAMPLE_RATE
        end_word = max(np.searchsorted(boundaries, max_end) - 1, first_word + 1)
        gain = 10 ** rng.uniform(-0.4, 0.4)
        clips.append(speech[boundaries[first_word] : boundaries[end_word]] * gain)
        text = f"<speaker-{speaker_name}> {' '.join(words[first_word:end_word])}<|endoftext|>"
        labels.append(torch.tensor(processor.tokenizer.encode(text, add_special_tokens=False)))
    features = processor.feature_extractor(clips, sampling_rate=ENCODER_SAMPLE_RATE, return_tensors="pt").input_features
    return features, torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL)


def load_base_model(directory, speaker_names):
    """Return the processor and the model, with one token per speaker and an input window of `WINDOW_S`."""
    processor = WhisperProcessor.from_pretrained(directory)
    processor.feature_extractor = type(processor.feature_extractor)(chunk_length=WINDOW_S)
    processor.tokenizer.add_tokens([f"<speaker-{name}>" for name in speaker_names], special_tokens=True)
    model = WhisperForConditionalGeneration.from_pretrained(directory, attn_implementation="eager")
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    position_count = WINDOW_S * ENCODER_FRAME_RATE_HZ
    model.config.max_source_positions = position_count
    encoder = model.get_encoder()
    position_embeddings = encoder.embed_positions.weight[:position_count].clone()
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(position_embeddings)
    return processor, model


def fine_tune_model(base_directory, output_directory, speakers, step_count, batch_size, device):
    """Train on the utterances in `speakers` (by name), and save the model and its processor in `output_directory`."""
    torch.manual_seed(0)
    utterances = list(align_utterances(speakers, device))
    if not utterances:
        raise SystemExit(f"no utterance of the {len(speakers)} private speakers could be aligned with its transcript")
    processor, model = load_base_model(base_directory, speakers)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.98), fused=True)
    scheduler = create_trapezoid_schedule(optimizer, step_count, warm_up_steps=15, decay_slope=1.5, final_factor=0.01)
    checkpoint = Checkpoint(output_directory.with_name("training-state.pt"), model, optimizer, scheduler)
    for step in range(checkpoint.restore_state() + 1, step_count + 1):
        features, labels = sample_batch(utterances, processor, batch_size, np.random.default_rng(step))
        features, labels = features.to(device), labels.to(device)
        with autocast_bf16(device):
            output = model(features, labels=labels)
        speaker_loss = torch.nn.functional.cross_entropy(output.logits[:, 0].float(), labels[:, 0])
        optimizer.zero_grad()
        (output.loss + SPEAKER_LOSS_WEIGHT * speaker_loss / labels.shape[1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        if step % CHECKPOINT_INTERVAL == 0 or step == step_count:
            checkpoint.save_state()
            print_progress(step, step_count, {"token loss": output.loss, "speaker loss": speaker_loss})
    processor.save_pretrained(output_directory)
    model.save_pretrained(output_directory)
    checkpoint.path.unlink()
