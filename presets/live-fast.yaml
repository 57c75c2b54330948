extends: live
description: The same guard with 8 ms of latency, for self-monitoring or playing music
shaping:
  hop_ms: 4
