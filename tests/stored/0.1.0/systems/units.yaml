description: The nearest of 500 k-means units
bottleneck:
  model:
    repository: facebook/wav2vec2-base-960h
    revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
  layers:
  - 8
  units: 500
  width: 192
  blocks: 4
weights: PACKAGE_DATA/systems/units.safetensors
pitch: false
speaker: fixed
