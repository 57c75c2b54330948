description: The layers of features and of hidden together, with the pitch contour
bottleneck:
  model:
    repository: facebook/wav2vec2-base-960h
    revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
  layers:
  - 8
  - -1
  units: 0
  width: 256
  blocks: 6
weights: PACKAGE_DATA/systems/blend.safetensors
pitch: true
speaker: fixed
