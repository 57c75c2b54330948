import numpy as np

from streamguard.audio.vad import VoiceDetector, get_sample_indices
from streamguard.scoring.segments import SEGMENT_FRAMES, Segmentation
from tests.support.interference import SAMPLE_RATE, make_music, set_level


def test_mix_that_cancels_speaker_does_not_count_remaining_music_as_voice(speech, other_speech):
    turn_length = 4 * SAMPLE_RATE
    voices = np.concatenate(
        [
            set_level(speech[:turn_length], -24)[:, None] * [1, 0.3],
            set_level(other_speech[:turn_length], -24)[:, None] * [0.3, 1],
        ]
    )
    music = set_level(make_music(2 * turn_length), -42)[:, None] * [1, -0.5]
    segmentation = Segmentation.from_audio(np.float32(voices + music), VoiceDetector())
    music_durations_s = []
    for mix, vad_mask in zip(segmentation.mixes, segmentation.vad_mask, strict=True):
        is_turn_cancelled = (voices @ mix).reshape(2, -1).std(axis=1) < (music @ mix).std()
        sample_indices = get_sample_indices(np.flatnonzero(vad_mask), len(voices))
        music_durations_s.append(is_turn_cancelled[sample_indices // turn_length].sum() / SAMPLE_RATE)
    assert max(music_durations_s) < 0.25


def test_short_quiet_speech_has_own_segment_only_in_downmix(speech):
    loud_length, quiet_length = 5 * SAMPLE_RATE, 2 * SAMPLE_RATE
    voice = np.concatenate([set_level(speech[:loud_length], -20), set_level(speech[:quiet_length], -48)])
    music = set_level(make_music(len(voice)), -26) * (np.arange(len(voice)) < loud_length - SAMPLE_RATE)
    noise = set_level(np.random.default_rng(0).standard_normal(len(voice)), -54)
    segmentation = Segmentation.from_audio(np.float32([voice, music + noise]).T, VoiceDetector())
    short_segments = [segment for segment in segmentation.segments if len(segment.frame_indices) < SEGMENT_FRAMES]
    assert len(segmentation.mixes) > 1
    assert {segment.mix_index for segment in short_segments} == {0}


def test_pause_with_onset_of_quiet_word_has_no_segment_of_its_own(speech):
    loud = set_level(speech[: 5 * SAMPLE_RATE], -20)
    pause = set_level(np.random.default_rng(0).standard_normal(2 * SAMPLE_RATE), -60)
    onset = set_level(speech[SAMPLE_RATE : SAMPLE_RATE + 1600], -42)
    audio = np.concatenate([loud, pause, onset], dtype=np.float32)[:, None]
    segmentation = Segmentation.from_audio(audio, VoiceDetector())
    assert segmentation.voice_mask[-2]
    assert {len(segment.frame_indices) for segment in segmentation.segments} == {SEGMENT_FRAMES}
