description: A stream through the optimiser, under 4 s late. Needs no profile
encoders:
- ge2e
- campplus
shaping:
  hop_ms: 16.0
  bands: 40
  max_gain_db: 8.0
  margin_db: -1.0
  max_strength: 1.0
optimiser:
  steps: 22
  retries: 1
  aim: -1.8
  safe: 0.6
  telephone: 0.1
  words: 19.0
  weights:
    ge2e: 0.8
  contrast:
    ge2e: 0.0
  rate: 1.0
  damping: 0.3
  stand_ins: 0.0
  formants: 1.0
  costs:
    loudness: 2.2
    band_bark: 0.25
    envelope: 0.05
    crowding: 4.6
streaming:
  chunk_s: 2.0
  work_s: 1.7
