extends: balanced
description: A guard for each speaker, without a profile. Reaches held-out encoders, and is easier to hear
shaping:
  hop_ms: 8
  max_gain_db: 10
  margin_db: 7
optimiser:  # `protect --profile` has these settings too. A guard does not hold ASR features, so they do not either.
  adapt_after_s: 600
  steps: 4
  rate: 0.3
  safe: 0.7
  early_stop: 0.65
  words: 0
  single_target:
    max_ge2e_inner_steps: 50
    quality_weight: 1
  costs:
    loudness: 4
    band_bark: 0.45
    envelope: 0.03
    crowding: 0
