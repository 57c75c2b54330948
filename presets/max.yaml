extends: balanced
description: May be audible, and is slow. Also lowers the scores of held-out encoders, though seldom enough
shaping:
  bands: 80
  max_gain_db: 7
  margin_db: 12
optimiser:
  steps: 20
  inner_steps: 1
  momentum: 0.6
  warm_start_db: 0
  min_snr_db: 25
  early_stop: -3
  single_target:
    quality_weight: 1
  rate: 0.55
  damping: 1
  telephone: 0
  words: 30
  stand_ins: 4
  weights:
    ge2e: 0.8
  costs:
    loudness: 2.8
    envelope: 1
    crowding: 0
