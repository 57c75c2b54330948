description: The Voice Guard paper's additive noise, for comparison. May be audible, and is very slow
encoders: [ge2e, campplus]
shaping:
  hop_ms: 8
  margin_db: 0
noise:
  epsilon: 0.01  # Not in the paper. The smallest of 0.003, 0.01 and 0.03 that defeated every clone of 8 speakers.
  learning_rate: 0.001
  first_steps: 3000
  second_steps: 1500
  rounds: 4  # Not in the paper. The authors' code runs 4 to 8.
  alpha: 1
  push: 0.1
  safe: 0.6
