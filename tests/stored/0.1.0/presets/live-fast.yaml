description: The same guard 8 ms late, for when you hear yourself or play along
encoders:
- ge2e
- campplus
shaping:
  hop_ms: 4.0
  bands: 40
  max_gain_db: 10.0
  margin_db: 1.0
  max_strength: 1.4
enrolment:
  steps: 500
  learning_rate: 0.005
  aim: -1.0
  safe: -0.3
  colour_cost: 0.02
  costs:
    loudness: 1.4
    band_bark: 0.45
    envelope: 0.03
    crowding: 0.0
