"""Reference filter bank features from kaldi-native-fbank."""

import kaldi_native_fbank
import numpy as np


def compute_kaldi_fbank(speech, window="povey", scale=1):
    """Return (frames, 80) log filter bank energies of mono 16 kHz `speech`, without dither."""
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.window_type = window
    options.mel_opts.num_bins = 80
    fbank = kaldi_native_fbank.OnlineFbank(options)
    fbank.accept_waveform(16_000, (speech * scale).tolist())
    fbank.input_finished()
    return np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)])
