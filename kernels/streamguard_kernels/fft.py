"""A real FFT of any even length, by Stockham's algorithm. No library's FFT can be compiled into a kernel.

`twiddles` (fft_length,) holds exp(-2 pi i k / fft_length). Unsigned indices omit numba's test for negative ones.
"""

import numpy as np
from numba import uintp

from streamguard_kernels.jit import Complexes, Floats, make_view, realtime_kernel, subroutine


@subroutine
def _run_radix_4_pass(source: Complexes, twiddles: Complexes, stride: int, target: Complexes) -> None:
    quarter = source.size // 4
    for start in range(quarter // stride):
        offset = start * stride
        w1, w2, w3 = twiddles[uintp(2 * offset)], twiddles[uintp(4 * offset)], twiddles[uintp(6 * offset)]
        for q in range(stride):
            i, j = offset + q, 4 * offset + q
            a, b = source[uintp(i)], source[uintp(i + quarter)]
            c, d = source[uintp(i + 2 * quarter)], source[uintp(i + 3 * quarter)]
            even_sum, even_difference, odd_sum = a + c, a - c, b + d
            rotated = np.complex64(complex(b.imag - d.imag, d.real - b.real))  # -i (b - d)
            target[uintp(j)] = even_sum + odd_sum
            target[uintp(j + stride)] = w1 * (even_difference + rotated)
            target[uintp(j + 2 * stride)] = w2 * (even_sum - odd_sum)
            target[uintp(j + 3 * stride)] = w3 * (even_difference - rotated)


@subroutine
def _run_generic_pass(source: Complexes, twiddles: Complexes, radix: int, stride: int, target: Complexes) -> None:
    part_length = source.size // radix
    for start in range(part_length // stride):
        for k in range(radix):
            output_offset = (radix * start + k) * stride
            for q in range(stride):
                target[uintp(output_offset + q)] = 0
            for j in range(radix):
                offset = start * stride + j * part_length
                weight = twiddles[uintp(2 * k * offset) % uintp(twiddles.size)]
                for q in range(stride):
                    target[uintp(output_offset + q)] += weight * source[uintp(offset + q)]


@subroutine
def _transform_complex(values: Complexes, twiddles: Complexes, scratch: Complexes) -> bool:
    """Compute the DFT of `values` in it or in `scratch`, both (fft_length / 2,). Return True if it is in `scratch`."""
    stride, radix, is_swapped = 1, 2, False
    while stride < values.size:
        remaining_length = values.size // stride
        if remaining_length % 4 == 0:
            _run_radix_4_pass(values, twiddles, stride, scratch)
            stride *= 4
        else:  # These come last, where a large stride lets their inner loops vectorize.
            while remaining_length % radix:
                radix += 1
            _run_generic_pass(values, twiddles, radix, stride, scratch)
            stride *= radix
        values, scratch, is_swapped = scratch, values, not is_swapped
    return is_swapped


@subroutine
def _combine_mirrored_bins(a: np.complex64, b: np.complex64, twiddle: np.complex64, scale: np.float32) -> np.complex64:
    """Convert between a real signal's DFT and that of its sample pairs, taken as complex numbers."""
    total, rotated = a + b.conjugate(), twiddle * (a - b.conjugate())
    return np.complex64(complex((total.real + rotated.imag) * scale, (total.imag - rotated.real) * scale))


@realtime_kernel
def compute_rfft(frame: Floats, twiddles: Complexes, scratch: Complexes, out: Complexes) -> None:
    """Write `numpy.fft.rfft(frame)` to `out`. Overwrites `frame` (fft_length,) and `scratch` (fft_length / 2,)."""
    half = scratch.size
    input_pairs = make_view(frame, (half,), np.complex64)
    pairs = scratch if _transform_complex(input_pairs, twiddles, scratch) else input_pairs
    out[0], out[half] = pairs[0].real + pairs[0].imag, pairs[0].real - pairs[0].imag
    for k in range(1, half):
        out[k] = _combine_mirrored_bins(pairs[k], pairs[uintp(half - k)], twiddles[k], np.float32(0.5))


@realtime_kernel
def compute_irfft(spectrum: Complexes, twiddles: Complexes, scratch: Complexes, out: Floats) -> None:
    """Write `numpy.fft.irfft(spectrum)` to `out` (fft_length,). Overwrites `scratch` (fft_length / 2,)."""
    half, scale = scratch.size, np.float32(1 / out.size)
    output_pairs = make_view(out, (half,), np.complex64)
    for k in range(half):  # The forward transform of the reversed bins is the inverse transform.
        scratch[k] = _combine_mirrored_bins(spectrum[uintp(half - k)], spectrum[k], twiddles[k], scale)
    if not _transform_complex(scratch, twiddles, output_pairs):
        for n in range(half):
            output_pairs[n] = scratch[n]
