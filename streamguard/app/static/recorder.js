// Records the microphone as mono WAV. MediaRecorder is lossy, and its formats need the media extra.

const ERROR_MESSAGES = {
  NotAllowedError: "The browser did not allow the microphone. Allow it beside the address bar, or drop a recording.",
  NotFoundError: "No microphone was found. Connect one, or drop a recording.",
};

/** Start to record, and resolve to the recording. `onBlock` receives the duration in seconds and the peak in dBFS. */
export async function startRecording(deviceId, onBlock) {
  // The guard must train on the unprocessed signal, which is what it receives in live use.
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  if (deviceId) audio.deviceId = { exact: deviceId };
  const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(ERROR_MESSAGES[error.name] ?? `The microphone could not be opened: ${error.message}`);
  });
  const context = new AudioContext({ latencyHint: "playback" });
  await context.audioWorklet.addModule("capture-worklet.js");
  const node = new AudioWorkletNode(context, "capture", { channelCount: 1, channelCountMode: "explicit" });
  const blocks = [];
  node.port.onmessage = ({ data: block }) => {
    blocks.push(block);
    const peak = block.reduce((maximum, sample) => Math.max(maximum, Math.abs(sample)), 1);
    onBlock((blocks.length * block.length) / context.sampleRate, 20 * Math.log10(peak / 32767));
  };
  context.createMediaStreamSource(stream).connect(node).connect(context.destination); // The node outputs silence.
  return {
    deviceId: stream.getAudioTracks()[0].getSettings().deviceId,
    /** Release the microphone, and return the WAV file. */
    stop(fileName) {
      node.port.onmessage = null;
      stream.getTracks().forEach((track) => track.stop());
      context.close();
      const dataByteCount = blocks.reduce((total, block) => total + block.byteLength, 0);
      return new File([...createWavHeader(dataByteCount, context.sampleRate), ...blocks], fileName);
    },
  };
}

function createWavHeader(dataByteCount, sampleRate) {
  const [formatChunkSize, pcmFormat, channelCount, bytesPerSample] = [16, 1, 1, 2];
  return [
    "RIFF",
    Uint32Array.of(36 + dataByteCount),
    "WAVEfmt ",
    Uint32Array.of(formatChunkSize),
    Uint16Array.of(pcmFormat, channelCount),
    Uint32Array.of(sampleRate, sampleRate * bytesPerSample),
    Uint16Array.of(bytesPerSample, 8 * bytesPerSample),
    "data",
    Uint32Array.of(dataByteCount),
  ];
}
