description: An ASR model's logits, with the pitch contour
bottleneck:
  model:
    repository: facebook/wav2vec2-base-960h
    revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
  layers: logits
  width: 192
  blocks: 4
weights: logits.safetensors
pitch: true
