"""The guard: a causal network that predicts band gains from each STFT frame's power spectrum."""

import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from streamguard.adversarial.weight_keys import convert_from_stored_keys, convert_to_stored_keys
from streamguard.config.constants import GUARD_BAND_COUNT, GUARD_BIN_COUNT, GUARD_LOOKAHEAD_STEPS
from streamguard.encoders.features.front_ends import make_triangular_filters
from streamguard.encoders.onnx_io.export import trace_module
from streamguard.engine.filter_design import hz_to_mel
from streamguard.runtime.atomic_write import write_atomically

_MEL_BIN_COUNT, _LSTM_SIZE, _HIDDEN_SIZE = 72, 192, 256
_ONNX_OPSET = 17
STATE_SIZE = 2 * _LSTM_SIZE  # The LSTM's hidden state, then its cell state.


class GuardNetwork(nn.Module):
    """Log-mel features, one LSTM layer with a skip connection, and a two-layer head.

    A file's gains add a second output layer, `lookahead_layer`, which sees `GUARD_LOOKAHEAD_STEPS` later frames.
    """

    filters: Tensor

    def __init__(self, hidden_size: int = _HIDDEN_SIZE) -> None:
        super().__init__()
        mel_edges = np.linspace(hz_to_mel(30), hz_to_mel(7700), _MEL_BIN_COUNT + 2)
        filters = make_triangular_filters(mel_edges, hz_to_mel(np.linspace(0, 8000, GUARD_BIN_COUNT)))
        self.register_buffer("filters", torch.tensor(filters.T, dtype=torch.float32))
        self.input_layer = nn.Linear(_MEL_BIN_COUNT + 1, _LSTM_SIZE)
        self.lstm = nn.LSTM(_LSTM_SIZE, _LSTM_SIZE, batch_first=True)
        self.hidden_layer = nn.Linear(2 * _LSTM_SIZE, hidden_size)
        self.output_layer = nn.Linear(hidden_size, GUARD_BAND_COUNT)
        self.lookahead_layer = nn.Linear(hidden_size, GUARD_BAND_COUNT)
        for parameter in self.lookahead_layer.parameters():
            nn.init.zeros_(parameter)

    def forward(self, power: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the gains of consecutive frames.

        Args:
            power: (clips, steps, GUARD_BIN_COUNT), scaled so that a full-scale sine has a power of 1.
            state: (clips, STATE_SIZE), zeros at the start of a stream.

        Returns:
            The normalized gains (clips, steps, GUARD_BAND_COUNT), as fractions of `max_gain_db` in [-1, 1], and the
            next state.
        """
        hidden, next_state = self._compute_hidden(power, state)
        return self.output_layer(hidden.relu()).tanh(), next_state

    def predict_gains(
        self, power: Tensor, state: Tensor, speaker_embeddings: Tensor, *, uses_lookahead: bool
    ) -> tuple[Tensor, Tensor]:
        """Return `forward`'s results for a stream, or for a file. Only a `BaseGuard` reads `speaker_embeddings`."""
        hidden, next_state = self._compute_hidden(power, state)
        activations, logits = self._compute_logits(hidden, speaker_embeddings)
        corrections = self.lookahead_layer(activations).tanh()[:, GUARD_LOOKAHEAD_STEPS:]
        corrections = nn.functional.pad(corrections, (0, 0, 0, GUARD_LOOKAHEAD_STEPS))
        return logits.tanh() + uses_lookahead * corrections, next_state

    def _compute_logits(self, hidden: Tensor, speaker_embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden layer's activations, and the output layer's result for them."""
        activations = hidden.relu()
        return activations, self.output_layer(activations)

    def _compute_hidden(self, power: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden layer's result before its ReLU, and the next state."""
        log_mels = (power @ self.filters + 1e-11).log()
        level = log_mels.mean(dim=2, keepdim=True)
        features = torch.cat([(log_mels - level) / 2, (level + 13) / 3], dim=2)
        projected = self.input_layer(features).relu()
        initial_state = state[None, :, :_LSTM_SIZE].contiguous(), state[None, :, _LSTM_SIZE:].contiguous()
        lstm_output, (hidden_state, cell_state) = self.lstm(projected, initial_state)
        hidden = self.hidden_layer(torch.cat([projected, lstm_output], dim=2))
        return hidden, torch.cat([hidden_state[0], cell_state[0]], dim=1)

    def save_weights(self, path: Path) -> None:
        """Write the parameters to the .npz file `path`, in half precision."""
        weights: dict[str, Any] = {name: value.detach().cpu().half().numpy() for name, value in self.named_parameters()}
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **convert_to_stored_keys("guard", weights))

    @classmethod
    def from_weights(cls, path: Path) -> Self:
        """Return a trainable network with the parameters that `save_weights` wrote to `path`."""
        network = cls()
        with np.load(path) as stored:
            weights = convert_from_stored_keys("guard", stored)
        for name, parameter in network.named_parameters():
            parameter.data.copy_(torch.from_numpy(weights[name]))
        return network

    def scale_gains(self, scale: float) -> Self:
        """Return a copy whose gains are multiplied by `scale`, before their saturation at -1 and 1."""
        network = copy.deepcopy(self)
        for parameter in (*network.output_layer.parameters(), *network.lookahead_layer.parameters()):
            parameter.data.mul_(scale)
        return network

    def to_onnx(self, *, lookahead: bool = False) -> bytes:
        """Return the graph for one clip of any length, from `power` and `state` to `shares` and `next_state`.

        With `lookahead`, `shares` are the corrections of `lookahead_layer`.
        """
        network = copy.deepcopy(self).cpu()
        if lookahead:
            network.output_layer = network.lookahead_layer
        graph = trace_module(
            network,
            example_inputs=(torch.ones(1, 2, GUARD_BIN_COUNT), torch.zeros(1, STATE_SIZE)),
            input_names=["power", "state"],
            output_names=["shares", "next_state"],  # `shares` is the released name of the normalized gains.
            opset=_ONNX_OPSET,
            dynamic_axes={"power": {1: "steps"}, "shares": {1: "steps"}},
        )
        return bytes(graph.SerializeToString())
