"""A direct, unoptimized implementation of the masking threshold of Voice Guard, Appendix A."""

import numpy as np


def compute_reference_threshold_db(psd_db, frequency_hz):
    """Return one frame's threshold by Eq. 12 to 18, with the corrections that the architecture docs list.

    `psd_db` (bins,) is normalized so that the spectrogram's peak is at 96 dB.
    """
    khz = np.maximum(frequency_hz, 20) / 1000
    absolute_db = np.minimum(3.64 * khz**-0.8 - 6.5 * np.exp(-0.6 * (khz - 3.3) ** 2) + 1e-3 * khz**4, 96)
    bark = 13 * np.arctan(0.76 * frequency_hz / 1000) + 3.5 * np.arctan((frequency_hz / 7500) ** 2)
    maxima = [k for k in range(1, len(psd_db) - 1) if psd_db[k] >= psd_db[k - 1] and psd_db[k] >= psd_db[k + 1]]
    level_db = {k: 10 * np.log10(np.sum(10 ** (psd_db[k - 1 : k + 2] / 10))) for k in maxima}
    audible = [k for k in maxima if level_db[k] > absolute_db[k]]
    maskers = [k for k in audible if all(level_db[k] >= level_db[j] for j in audible if abs(bark[j] - bark[k]) < 0.5)]
    total_power = 10 ** (absolute_db / 10)
    for k in maskers:
        distance = bark - bark[k]
        spread_db = np.where(distance <= 0, 27 * distance, (-27 + 0.37 * max(level_db[k] - 40, 0)) * distance)
        total_power += 10 ** ((level_db[k] - 6.025 - 0.275 * bark[k] + spread_db) / 10)
    return 10 * np.log10(total_power)
