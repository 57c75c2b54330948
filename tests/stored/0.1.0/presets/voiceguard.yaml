description: The Voice Guard paper's added noise, for comparison. May be heard, and
  is very slow
encoders:
- ge2e
- campplus
shaping:
  hop_ms: 8.0
  bands: 40
  max_gain_db: 8.0
  margin_db: 0.0
  max_strength: 1.0
noise:
  epsilon: 0.01
  learning_rate: 0.001
  first_steps: 3000
  second_steps: 1500
  rounds: 4
  alpha: 1.0
  push: 0.1
  safe: 0.6
