"""The paper's baselines, from Huang et al. (2021): Eq. 1 on the mel spectrogram, and on the waveform through Eq. 2."""

import numpy as np
import torch

from streamguard.audio.arrays import pad_or_trim
from streamguard.research.conversion.vocoder import invert_mels
from streamguard.research.voice_guard.attack import compute_targeted_loss, run_adam
from streamguard.research.voice_guard.targets import select_least_likely
from streamguard.runtime.torch_device import autocast_bf16


class BaselineAttacks:
    """The embedding (`emb`), feedback (`fb`) and end-to-end (`e2e`) attacks on one converter.

    Args:
        converter: The attacked `Converter`.
        clips: The waveforms to protect, all of one length.
        sources: For each clip, the waveform that supplies the content of its clone, all of one length.
        candidates: Embeddings (speaker_count, size) from which each clip's target speaker is selected.
        config: A `VoiceGuardConfig`.
    """

    def __init__(self, converter, clips, sources, candidates, config):
        self._network, self._config, self._device = converter.network, config, candidates.device
        for module in self._network.modules():
            if isinstance(module, torch.nn.LSTM):
                module.train()  # cuDNN computes LSTM gradients only in training mode.
        self._clips = clips
        self._waveforms = torch.tensor(np.stack(clips), device=self._device)
        contents, f0_contours = zip(*map(converter.encode_content, sources), strict=True)
        self._content, self._f0_contours = torch.cat(contents), torch.cat(f0_contours)
        self._mels = self._network.mel(self._waveforms)
        self._clean_embeddings = self._network.speaker_encoder(self._mels)
        self._target_embeddings = select_least_likely(self._clean_embeddings, candidates)

    def reconstruct_clips(self):
        """Return the clips through the front end and the vocoder, without a perturbation."""
        return self._vocode_mels(self._mels)

    def perturb_mels(self, method, epsilon, step_count):
        """Return the vocoded clips after a perturbation of at most `epsilon` per mel bin."""
        compute_loss = self._create_loss(method)
        noise = self._optimize_noise(
            self._mels.shape, lambda noise: compute_loss(self._mels + epsilon * noise), step_count
        )
        return self._vocode_mels(self._mels + epsilon * noise)

    def perturb_waveforms(self, method):
        """Return the clips after a perturbation of at most `config.epsilon` times their peak."""
        compute_loss = self._create_loss(method)
        bounds = self._config.epsilon * self._waveforms.abs().amax(dim=1, keepdim=True)

        def compute_waveform_loss(noise):
            return compute_loss(self._network.mel(self._waveforms + bounds * noise))

        noise = self._optimize_noise(self._waveforms.shape, compute_waveform_loss, self._config.stage1_steps)
        return list((self._waveforms + bounds * noise).cpu().numpy())

    def _convert_sources(self, speaker_embeddings):
        return self._network.decode_mels(self._content, self._f0_contours, speaker_embeddings).float()

    def _create_loss(self, method):
        """Return Eq. 1 as a function of the perturbed mels."""
        speaker_encoder = self._network.speaker_encoder
        target, source = self._target_embeddings, self._clean_embeddings
        if method == "e2e":
            target, source = self._convert_sources(target), self._convert_sources(source)

        def compute_loss(mels):
            with autocast_bf16(self._device):
                output = speaker_encoder(mels)
                if method == "e2e":
                    output = self._convert_sources(output)
                elif method == "fb":
                    output = speaker_encoder(self._convert_sources(output))
                return compute_targeted_loss(output.float(), target, source, self._config.source_repulsion_weight)

        return compute_loss

    def _vocode_mels(self, mels):
        """Return waveforms at the level of the original clips, which the converter's front end normalizes away."""
        waveforms = []
        for clip_mels, clip in zip(mels, self._clips, strict=True):
            waveform = pad_or_trim(invert_mels(self._network.mel, clip_mels), len(clip))
            waveforms.append(waveform * clip.std() / waveform.std())
        return waveforms

    def _optimize_noise(self, shape, compute_loss, step_count):
        """Return the noise tanh(w), within ±1, that minimizes `compute_loss`."""
        w = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self._device)
        return run_adam(w, compute_loss, step_count, self._config.learning_rate, lambda: None).tanh()
