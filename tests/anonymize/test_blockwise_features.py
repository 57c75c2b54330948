"""The blockwise front end equals the one in transformers."""

import pytest
import torch
from transformers import Wav2Vec2Config
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

from streamguard.anonymize.blockwise_features import BlockwiseFeatureEncoder


@pytest.mark.parametrize("norm", ["group", "layer"])
@pytest.mark.parametrize("sample_count", [400, 16_080, 16_399, 16_400, 40_000])
@torch.no_grad()
def test_blockwise_features_match_single_pass(speech, norm, sample_count):
    torch.manual_seed(0)
    encoder = Wav2Vec2FeatureEncoder(Wav2Vec2Config(conv_dim=[8] * 7, conv_bias=True, feat_extract_norm=norm)).eval()
    for parameter in encoder.parameters():
        parameter.normal_(0, 0.4)
    waveforms = torch.tensor(10 * speech[None, 8000 : 8000 + sample_count] + 0.5)
    actual = BlockwiseFeatureEncoder(encoder.conv_layers)(waveforms)
    torch.testing.assert_close(actual, encoder(waveforms), atol=1e-3, rtol=1e-3)
