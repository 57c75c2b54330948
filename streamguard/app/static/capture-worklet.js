// Runs on the audio thread, and posts the microphone's samples to recorder.js as 16-bit blocks.

const BLOCK_LENGTH = 4096;

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    #block = new Int16Array(BLOCK_LENGTH);
    #sampleCount = 0;

    process([[samples = []]]) {
      for (const sample of samples) {
        this.#block[this.#sampleCount++] = Math.round(32767 * Math.max(-1, Math.min(sample, 1)));
        if (this.#sampleCount === BLOCK_LENGTH) {
          this.port.postMessage(this.#block); // It is copied.
          this.#sampleCount = 0;
        }
      }
      return true;
    }
  },
);
