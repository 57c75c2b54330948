description: May be heard, and is slow. Also moves encoders that it is not aimed at,
  though seldom far enough
encoders:
- ge2e
- campplus
shaping:
  hop_ms: 16.0
  bands: 80
  max_gain_db: 7.0
  margin_db: 12.0
  max_strength: 1.0
optimiser:
  steps: 20
  retries: 4
  aim: -1.8
  safe: 0.6
  telephone: 0.0
  words: 30.0
  weights:
    ge2e: 0.8
  contrast:
    ge2e: 1.0
  rate: 0.55
  damping: 1.0
  stand_ins: 4.0
  formants: 1.0
  costs:
    loudness: 2.8
    band_bark: 0.25
    envelope: 1.0
    crowding: 0.0
