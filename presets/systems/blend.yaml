description: The layers of the features and hidden systems combined, with the pitch contour
bottleneck:
  model:
    repository: facebook/wav2vec2-base-960h
    revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
  layers: [8, -1]
  width: 256
  blocks: 6
weights: blend.safetensors
pitch: true
