description: Speech as it is spoken, in another voice that is drawn for each run.
  Needs no profile
encoders:
- ge2e
- campplus
shaping:
  hop_ms: 8.0
  bands: 40
  max_gain_db: 8.0
  margin_db: 0.0
  max_strength: 1.0
disguise:
  pitch:
  - 1.3
  - 1.42
  formants:
  - 1.3
  - 1.38
  colour_db: 4.0
