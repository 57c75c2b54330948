"""The live microphone path, which runs in three processes.

- The audio process (audio_process): microphone -> gated_processor -> buffer -> virtual microphone. On a sound server
  server_loop moves the audio, and elsewhere PortAudio's callbacks do.
- The monitor process (monitor_process) scores the processor's output with the speaker encoders.
- The main process (session, supervisor) restarts both, and opens the gate only while they and the devices are healthy.

They communicate through shared_state. Other programs reach the main process through control.
"""
