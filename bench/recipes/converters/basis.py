"""Changes the basis of a converter's speaker embedding without changing its output.

After training, one direction holds 60% of the variance between speakers and dominates the cosine, which `--encoder`
scores. In the new basis, a squared distance is the mean of the whitened one and of its linear prediction of GE2E's.
"""

import torch

SPREAD_FLOOR = 0.1  # Relative to the largest singular value. It keeps whitening from amplifying noise directions.
RIDGE_WEIGHT = 0.1
MAX_REGRESSION_CLIPS, REGRESSION_FRAMES, BATCH_SIZE = 1500, 256, 50


@torch.no_grad()
def change_embedding_basis(network, waveforms, dataset):
    """Modify `network` in place.

    Args:
        network: A `ConverterNetwork` on the CPU, with its own speaker encoder.
        waveforms: Mono 16 kHz speech, one array per speaker, of at least as many speakers as embedding dimensions.
        dataset: The result of `load_dataset`.
    """
    network.eval()
    mels = (network.mel(torch.from_numpy(waveform)[None]) for waveform in waveforms)
    embeddings = torch.cat([network.speaker_encoder(speaker_mels) for speaker_mels in mels])
    center = embeddings.mean(dim=0)
    centered = embeddings - center
    _, singular_values, directions = torch.linalg.svd(centered, full_matrices=False)
    whitening = directions / (singular_values + SPREAD_FLOOR * singular_values[0])[:, None]
    whitening /= (centered @ whitening.T).std()
    whitened = centered @ whitening.T

    regression = fit_ge2e_regression(network, whitening, dataset)
    regression *= whitened.norm() / (whitened @ regression).norm()
    metric = (torch.eye(len(center)) + regression @ regression.T) / 2
    fold_basis_into_weights(network, center, torch.linalg.cholesky(metric).T @ whitening)


def fit_ge2e_regression(network, whitening, dataset):
    """Return the ridge regression (embedding_size, 256) from whitened embeddings to GE2E's."""
    mels = dataset["mels"][:MAX_REGRESSION_CLIPS, :REGRESSION_FRAMES]
    inputs = torch.cat([network.speaker_encoder(batch.float()) for batch in mels.split(BATCH_SIZE)]) @ whitening.T
    targets = dataset["ge2e_embeddings"][:MAX_REGRESSION_CLIPS]
    inputs, targets = inputs - inputs.mean(dim=0), targets - targets.mean(dim=0)
    regularization = RIDGE_WEIGHT * len(inputs) * torch.eye(len(whitening))
    return torch.linalg.solve(inputs.T @ inputs + regularization, inputs.T @ targets)


def fold_basis_into_weights(network, center, basis):
    """Apply `basis` in the speaker encoder's output layer, and its inverse in every layer that reads the embedding."""
    output_layer = network.speaker_encoder.output_layer
    output_layer.bias.copy_(basis @ (output_layer.bias - center))
    output_layer.weight.copy_(basis @ output_layer.weight)

    harmonics = network.harmonics
    layers = [harmonics.pitch_projection, harmonics.eq_projection, harmonics.speaker_projection]
    consumers = [(layer.weight, layer.bias) for layer in layers]
    if network.config.quantizer:
        lstm = network.decoder.first_lstm
        consumers.append((lstm.weight_ih_l0[:, -len(center) :], lstm.bias_ih_l0))
    else:
        consumers += [(layer.weight, layer.bias) for layer in network.decoder.adain_projections]
    for weight, bias in consumers:
        bias += weight @ center
        weight.copy_(weight @ basis.inverse())
