"""The time loops of one LSTM layer. Arrays are time-major, and gates are in torch's order (i, f, g, o)."""

import numpy as np
from streamguard_kernels.jit import Floats, kernel
from streamguard_kernels.network import compute_tanh

GATE_COUNT = 4
_ONE, _HALF = np.float32(1), np.float32(0.5)


@kernel
def _add_product(rows: Floats, weight: Floats, output: Floats) -> None:
    """Add `rows @ weight.T` to `output`. `len(weight)` must be a multiple of 4.

    BLAS repacks `weight` on every call, which dominates for a few rows. 3 × 4 sums fill AVX2's registers.
    """
    last_row = len(rows) - 1
    for j in range(0, len(weight), 4):
        w0, w1, w2, w3 = weight[j], weight[j + 1], weight[j + 2], weight[j + 3]
        for i in range(0, len(rows), 3):
            a, b, c = rows[i], rows[min(i + 1, last_row)], rows[min(i + 2, last_row)]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = np.float32(0)
            for k in range(len(a)):
                a0, b0, c0 = a0 + a[k] * w0[k], b0 + b[k] * w0[k], c0 + c[k] * w0[k]
                a1, b1, c1 = a1 + a[k] * w1[k], b1 + b[k] * w1[k], c1 + c[k] * w1[k]
                a2, b2, c2 = a2 + a[k] * w2[k], b2 + b[k] * w2[k], c2 + c[k] * w2[k]
                a3, b3, c3 = a3 + a[k] * w3[k], b3 + b[k] * w3[k], c3 + c[k] * w3[k]
            sums = ((a0, a1, a2, a3), (b0, b1, b2, b3), (c0, c1, c2, c3))
            for row in range(3):
                if i + row <= last_row:
                    for column in range(4):
                        output[i + row, j + column] += sums[row][column]


@kernel
def run_forward(gates: Floats, recurrent_weight: Floats, cells: Floats, hidden: Floats) -> None:
    """Compute all time steps from a zero state.

    Args:
        gates: (steps, batch, 4 * size). The projected input with both biases, overwritten by the gate activations.
        recurrent_weight: (4 * size, size).
        cells: (steps + 1, batch, size), with zeros at index 0. Receives the cell states.
        hidden: (steps, batch, size). Receives the outputs.
    """
    step_count, batch_size, size = hidden.shape
    for step in range(step_count):
        if step:
            _add_product(hidden[step - 1], recurrent_weight, gates[step])
        for row in range(batch_size):
            for gate in range(GATE_COUNT):
                values = gates[step, row, gate * size :]
                scale = _ONE if gate == 2 else _HALF  # sigmoid(x) = (tanh(x / 2) + 1) / 2
                for k in range(size):
                    values[k] = scale * compute_tanh(scale * values[k]) + (_ONE - scale)
            i = gates[step, row]
            f, g, o = i[size:], i[2 * size :], i[3 * size :]
            previous_cell, cell, output = cells[step, row], cells[step + 1, row], hidden[step, row]
            for k in range(size):
                cell[k] = f[k] * previous_cell[k] + i[k] * g[k]
                output[k] = o[k] * compute_tanh(cell[k])


@kernel
def run_backward(
    gates: Floats, transposed_weight: Floats, cells: Floats, hidden_gradient: Floats, gate_gradient: Floats
) -> None:
    """Backpropagate through `run_forward`, given its results `gates` and `cells`.

    Args:
        transposed_weight: (size, 4 * size).
        hidden_gradient: (steps, batch, size). The recurrent gradients are added to it.
        gate_gradient: Shaped like `gates`. Receives the gradient with respect to the projected input.
    """
    step_count, batch_size, size = hidden_gradient.shape
    cell_gradient = np.zeros((batch_size, size), np.float32)
    for step in range(step_count - 1, -1, -1):
        for row in range(batch_size):
            i, d_i = gates[step, row], gate_gradient[step, row]
            f, g, o = i[size:], i[2 * size :], i[3 * size :]
            d_f, d_g, d_o = d_i[size:], d_i[2 * size :], d_i[3 * size :]
            previous_cell, cell = cells[step, row], cells[step + 1, row]
            d_cell, d_hidden = cell_gradient[row], hidden_gradient[step, row]
            # Separate loops, because LLVM does not vectorize one in which many arrays may overlap.
            for k in range(size):
                cell_tanh = compute_tanh(cell[k])
                d_o[k] = d_hidden[k] * cell_tanh * o[k] * (_ONE - o[k])
                d_cell[k] += d_hidden[k] * o[k] * (_ONE - cell_tanh * cell_tanh)
            for k in range(size):
                d_i[k] = d_cell[k] * g[k] * i[k] * (_ONE - i[k])
                d_g[k] = d_cell[k] * i[k] * (_ONE - g[k] * g[k])
            for k in range(size):
                d_cell[k] *= f[k]
                d_f[k] = d_cell[k] * previous_cell[k] * (_ONE - f[k])
        if step:
            _add_product(gate_gradient[step], transposed_weight, hidden_gradient[step - 1])
