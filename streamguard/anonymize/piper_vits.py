"""The synthetic voice: a Piper VITS model (Kim et al., 2021), split into its text encoder, flow and decoder."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.errors import StreamGuardError
from streamguard.runtime import model_store
from streamguard.runtime.atomic_write import write_atomically
from streamguard.runtime.model_store import ModelSource
from streamguard.runtime.onnx_sessions import open_session

VITS_NAME = "piper-ljspeech"
VITS_SAMPLE_RATE, VITS_HOP_LENGTH, LATENT_SIZE = 22_050, 256, 192

_make_source = partial(
    ModelSource, repository="rhasspy/piper-voices", revision="787e2bde51f316fdd6727dbe37b765f37c766413"
)
_MODEL_FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
VITS_SOURCE = _make_source(
    file=_MODEL_FILE, megabytes=64, sha256="6f52a751e2349abe7a76735eb09dc1875298c77ea2342ffd2fef79ff81b87f22"
)
VITS_CONFIG_SOURCE = _make_source(file=f"{_MODEL_FILE}.json", megabytes=0.005)

_DECODER_BLOCK_FRAMES, _DECODER_CONTEXT_FRAMES = 128, 12  # The context covers the receptive field.
# The input and output tensors of each subgraph, by their names in the published graph.
_SUBGRAPHS = {
    "text": (["input", "input_lengths", "scales"], ["/enc_p/Split_output_0", "/enc_p/Split_output_1", "/Exp_output_0"]),
    "flow": (["/Add_output_0", "/Cast_2_output_0"], ["/Mul_7_output_0"]),
    "decoder": (["/Mul_7_output_0"], ["/dec/Tanh_output_0"]),
}


@dataclass(frozen=True)
class TextPrior:
    """The VITS prior for the tokens of a text."""

    means: Floats  # (tokens, LATENT_SIZE)
    stds: Floats  # (tokens, LATENT_SIZE), nearly the same for every token.
    durations: Floats  # (tokens,), in frames, from the model's duration predictor.


class PiperVits:
    """Runs the parts of the model, which is downloaded on first use. Instances share their ONNX Runtime sessions."""

    def __init__(self) -> None:
        self._model_path = model_store.fetch_weights(VITS_NAME, VITS_SOURCE)

    def encode_text(self, text: str) -> TextPrior:
        """Return the prior of the English `text`, with a pause before and after it.

        Raises:
            StreamGuardError: If espeak-ng is not installed.
        """
        phoneme_ids = self._phoneme_ids
        symbols = f"^, {', '.join(_phonemize_text(text))}, "
        token_ids = []
        for symbol in symbols:
            if symbol in phoneme_ids:
                token_ids += phoneme_ids[symbol] + phoneme_ids["_"]  # A blank follows each symbol.
        token_ids += phoneme_ids["$"]
        noise_scales = np.zeros(3, np.float32)
        means, log_stds, durations = self._run_subgraph(
            "text", np.array([token_ids]), np.array([len(token_ids)]), noise_scales
        )
        return TextPrior(means[0].T, np.exp(log_stds[0].T), durations.reshape(-1))

    def apply_flow(self, prior_sample: Floats) -> Floats:
        """Map a sample of the prior to the decoder's input. Both are (frames, LATENT_SIZE)."""
        frame_mask = np.ones((1, 1, len(prior_sample)), np.float32)
        (latent,) = self._run_subgraph("flow", prior_sample.T[None], frame_mask)
        return np.asarray(latent[0].T)

    def decode_latent(self, latent: Floats) -> Floats:
        """Decode `latent` (frames, LATENT_SIZE) to (frames * VITS_HOP_LENGTH,) samples at VITS_SAMPLE_RATE.

        Overlapping blocks give the same samples as one pass, with less memory.
        """
        blocks = []
        for start in range(0, len(latent), _DECODER_BLOCK_FRAMES):
            context_start = max(start - _DECODER_CONTEXT_FRAMES, 0)
            context_end = start + _DECODER_BLOCK_FRAMES + _DECODER_CONTEXT_FRAMES
            (waveform,) = self._run_subgraph("decoder", latent[context_start:context_end].T[None])
            hops = waveform.reshape(-1, VITS_HOP_LENGTH)
            blocks.append(hops[start - context_start :][:_DECODER_BLOCK_FRAMES])
        return np.concatenate(blocks).reshape(-1)

    def _run_subgraph(self, name: str, *inputs: np.ndarray) -> list[Floats]:
        input_names, _ = _SUBGRAPHS[name]
        feed = dict(zip(input_names, map(np.ascontiguousarray, inputs), strict=True))
        return list(open_session(self._extract_subgraph(name), gpu=True).run(None, feed))

    def _extract_subgraph(self, name: str) -> Path:
        """Return the path of the subgraph's ONNX file, which is written beside the model on first use."""
        model_digest = model_store.compute_file_digest(self._model_path)
        path = self._model_path.with_name(f"{name}-{model_digest[:16]}.onnx")
        if path.exists():
            return path
        import onnx.utils

        model = onnx.load(self._model_path)
        input_names, output_names = _SUBGRAPHS[name]
        for tensor_name in input_names + output_names:
            if tensor_name.startswith("/"):  # The extractor needs a type for each intermediate tensor.
                value_info = onnx.helper.make_tensor_value_info(tensor_name, onnx.TensorProto.FLOAT, [None] * 3)
                model.graph.value_info.append(value_info)
        subgraph = onnx.utils.Extractor(model).extract_model(input_names, output_names)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(subgraph.SerializeToString())
        return path

    @cached_property
    def _phoneme_ids(self) -> dict[str, list[int]]:
        return _read_phoneme_ids(model_store.fetch_weights(VITS_NAME, VITS_CONFIG_SOURCE))


def find_espeak() -> str:
    """Return the path of the espeak-ng executable, or raise `StreamGuardError` if it is not on PATH."""
    executable = shutil.which("espeak-ng")
    if executable is None:
        raise StreamGuardError(
            "espeak-ng was not found on PATH: install it to synthesize a transcript, or choose another system"
        )
    return executable


@lru_cache(1)
def _read_phoneme_ids(config_path: Path) -> dict[str, list[int]]:
    return dict(json.loads(config_path.read_bytes())["phoneme_id_map"])


def _phonemize_text(text: str) -> list[str]:
    """Return an IPA string for each clause, with the espeak-ng voice that the model was trained on."""
    command = [find_espeak(), "-q", "--ipa", "-v", "en", "--stdin"]
    return subprocess.check_output(command, input=text, encoding="utf-8").strip().splitlines()
