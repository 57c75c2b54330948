# The built-in encoders. The documentation lists those that have been tested with their real weights.
# An entry without a calibration is calibrated on first use.
# Every value is part of the cache keys of stored results (EncoderConfig.format_cache_key).

ge2e:
  description: Resemblyzer's three-layer LSTM
  used_by: SV2TTS (Real-Time Voice Cloning). FreeVC and Chatterbox have the same design, in other checkpoints
  licence: Apache-2.0
  source:
    wheel: https://files.pythonhosted.org/packages/d9/b5/d897d5de5b2123a1ad5d32e8e007d83f76582f5c32c60992577263bd7c7e/Resemblyzer-0.1.4-py3-none-any.whl
    file: resemblyzer/pretrained.pt
    sha256: 39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e
    megabytes: 17
  architecture: ge2e
  trims_silence: true
  window_s: 1
  calibration: {stranger: 0.561, threshold: 0.745, basis: 251 LibriSpeech speakers}

chatterbox:
  description: Chatterbox's voice encoder, a three-layer LSTM
  used_by: Chatterbox, which also reads the reference through a CAM++, speech tokens and a mel prompt
  licence: MIT
  source:
    repository: ResembleAI/chatterbox
    revision: 5bb1f6ee58e50c3b8d408bc82a6d3740c2db6e18
    file: ve.safetensors
    sha256: f0921cab452fa278bc25cd23ffd59d36f816d7dc5181dd1bef9751a7fb61f63c
    megabytes: 6
  architecture: chatterbox
  trim_db: 20
  window_s: 1

campplus:
  description: CAM++ as CosyVoice ships it
  used_by: >-
    CosyVoice 2 and 3, which also read the reference through speech tokens and a mel prompt. Seed-VC, IndexTTS2 and
    Chatterbox have the same design, in other checkpoints
  licence: Apache-2.0
  source:
    repository: FunAudioLLM/CosyVoice2-0.5B
    revision: eec1ae6c79877dbd9379285cf8789c9e0879293d
    file: campplus.onnx
    sha256: a6ac6a63997761ae2997373e2ee1c47040854b4b759ea41ec48e4e42df0f4d73
    megabytes: 28
  front_end: {kind: fbank, window: povey}

resnet34:
  description: WeSpeaker's ResNet-34, trained on VoxCeleb
  used_by: WeSpeaker and pyannote, to tell speakers apart. No cloner is known to use it
  licence: CC-BY-4.0
  source:
    repository: Wespeaker/wespeaker-voxceleb-resnet34-LM
    revision: f0c48c298fd835726c27956a5d617bad7115627e
    file: voxceleb_resnet34_LM.onnx
    sha256: 7bb2f06e9df17cdf1ef14ee8a15ab08ed28e8d0ef5054ee135741560df2ec068
    megabytes: 27
  front_end: {kind: fbank, window: hamming, scale: 32768}

ecapa:
  description: WeSpeaker's ECAPA-TDNN 512, trained on VoxCeleb
  used_by: No cloner is known to use it. Qwen3-TTS and VoicePrivacy's attacker have the same design with other weights
  licence: CC-BY-4.0
  source:
    repository: Wespeaker/wespeaker-ecapa-tdnn512-LM
    revision: a2f3dcb1c8702caccc7a55ceb57f5e8d1842112b
    file: voxceleb_ECAPA512_LM.onnx
    sha256: d71b85d9b48058ef68004f04f1b78acebefb9dfcf542e19b976a12a5ad1f10b0
    megabytes: 25
  front_end: {kind: fbank, window: hamming, scale: 32768}

wavlm:
  description: Microsoft's wavlm-base-plus-sv, in Xenova's ONNX export
  used_by: Seed-VC's evaluation. No cloner is known to use it; kNN-VC uses WavLM-Large, another model
  licence: CC-BY-SA-3.0
  source:
    repository: Xenova/wavlm-base-plus-sv
    revision: e61029603001bd11295c36d878698708bf59190f
    file: onnx/model.onnx
    megabytes: 402
  front_end: {kind: waveform}
  output: embeddings

adain-vc:
  description: The speaker encoder of this project's compact AdaIN-VC
  used_by: Only the cloner of that name in `evaluate`
  licence: Apache-2.0
  window_s: 5
  architecture: converter
  calibration: {stranger: -0.003, threshold: 0.511, basis: 243 LibriSpeech speakers}

vqmivc:
  description: The speaker encoder of this project's compact VQMIVC
  used_by: Only the cloner of that name in `evaluate`
  licence: Apache-2.0
  window_s: 5
  architecture: converter
  calibration: {stranger: -0.003, threshold: 0.491, basis: 243 LibriSpeech speakers}
