"""Fits the F0 controller that all anonymization systems share, by ridge regression on VITS syntheses."""

from dataclasses import replace

import numpy as np

from streamguard.anonymize.f0_controller import CORRECTION_RADIUS, PREDICTOR_RADIUS, F0Controller, stack_context

MAX_LOG_F0_ERROR = 0.15  # Larger residuals are errors of the F0 tracker, and are excluded from the fit.
ROBUST_FIT_ROUNDS = 3


def solve_ridge(inputs, targets, regularization):
    gram_matrix = inputs.T @ inputs + regularization * np.eye(inputs.shape[1])
    return np.linalg.solve(gram_matrix, inputs.T @ targets).astype(np.float32)


def fit_f0_predictor(latents, f0_hz):
    """Return the weights that predict relative log F0 from `latents`, and the standard deviation of log F0."""
    inputs = np.pad(stack_context(latents, PREDICTOR_RADIUS), ((0, 0), (0, 1)), constant_values=1)
    voiced_mask = f0_hz > 0
    log_f0 = np.log(f0_hz.clip(1) / np.median(f0_hz[voiced_mask]))
    inlier_mask = voiced_mask
    for _ in range(ROBUST_FIT_ROUNDS):
        weights = solve_ridge(inputs[inlier_mask], log_f0[inlier_mask], 10)
        inlier_mask = voiced_mask & (np.abs(inputs @ weights - log_f0) < MAX_LOG_F0_ERROR)
    return weights, log_f0[inlier_mask].std()


def fit_f0_controller(vits, syntheses):
    """Return an `F0Controller` for `vits`. `syntheses` come from `AnonymizerDataset.load_synthesis`."""
    means = [example["means"].numpy() for example in syntheses]
    noises = [example["noise"].numpy() for example in syntheses]
    f0_hz = np.concatenate([example["f0_hz"].numpy() for example in syntheses])
    latents = np.concatenate([vits.apply_flow(mean + noise) for mean, noise in zip(means, noises, strict=True)])
    predictor_weights, log_f0_std = fit_f0_predictor(latents, f0_hz)
    prior_stds = vits.encode_text("Any text").stds.mean(axis=0)
    controller = F0Controller(predictor_weights, np.zeros(0, np.float32), log_f0_std, prior_stds)

    # The correction maps a change of log F0 back to the prior noise that caused it.
    noiseless_latents = np.concatenate([vits.apply_flow(mean) for mean in means])
    log_f0_change = (controller.predict_log_f0(latents) - controller.predict_log_f0(noiseless_latents)) * (f0_hz > 0)
    inputs = stack_context(log_f0_change[:, None], CORRECTION_RADIUS)
    return replace(controller, correction_weights=solve_ridge(inputs, np.concatenate(noises), 0.3))
