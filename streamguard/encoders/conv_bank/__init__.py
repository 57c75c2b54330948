"""The convolution-bank speaker encoder of AdaIN-VC and VQMIVC."""
