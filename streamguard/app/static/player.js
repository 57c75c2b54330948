// Loops clips of equal length in sample-accurate sync. All of them play, and switching only crossfades their gains.

const CROSSFADE_TIME_CONSTANT_S = 0.004;

export class ComparisonPlayer {
  #context;
  #clips = new Map(); // key: { buffer, gain, source }
  #selectedKey = null;
  #originTime = null; // the context time of position 0, or null while paused
  #pausedPositionS = 0;

  constructor(context) {
    this.#context = context;
  }

  get isPlaying() {
    return this.#originTime !== null;
  }

  get durationS() {
    return this.#clips.values().next().value?.buffer.duration ?? 0;
  }

  get positionS() {
    return this.isPlaying ? this.#getPositionAt(this.#context.currentTime) : this.#pausedPositionS;
  }

  hasClip(key) {
    return this.#clips.has(key);
  }

  /** Add an AudioBuffer. During playback it joins the others at their position. */
  addClip(key, buffer) {
    const gain = new GainNode(this.#context, { gain: key === this.#selectedKey ? 1 : 0 });
    gain.connect(this.#context.destination);
    this.#clips.set(key, { buffer, gain, source: null });
    if (this.isPlaying) this.#startSource(this.#clips.get(key), this.#getNextStartTime());
  }

  /** The gains approach their targets with one time constant, so that their sum stays 1. */
  selectClip(selectedKey) {
    this.#selectedKey = selectedKey;
    const time = this.#context.currentTime;
    for (const [key, { gain }] of this.#clips) {
      gain.gain.setTargetAtTime(key === selectedKey ? 1 : 0, time, CROSSFADE_TIME_CONSTANT_S);
    }
  }

  play() {
    if (this.isPlaying) return;
    const startTime = this.#getNextStartTime();
    this.#originTime = startTime - this.#pausedPositionS;
    for (const clip of this.#clips.values()) this.#startSource(clip, startTime);
  }

  pause() {
    if (!this.isPlaying) return;
    this.#pausedPositionS = this.positionS;
    this.#originTime = null;
    for (const { source } of this.#clips.values()) source.stop();
  }

  close() {
    this.pause();
    for (const { gain } of this.#clips.values()) gain.disconnect();
  }

  /** A source that is scheduled in the past starts late, and would then be out of sync. */
  #getNextStartTime() {
    const { currentTime, sampleRate } = this.#context;
    return Math.ceil((currentTime + 0.1) * sampleRate) / sampleRate;
  }

  #getPositionAt(time) {
    return Math.max(time - this.#originTime, 0) % this.durationS;
  }

  #startSource(clip, time) {
    clip.source = new AudioBufferSourceNode(this.#context, { buffer: clip.buffer, loop: true });
    clip.source.connect(clip.gain);
    clip.source.start(time, this.#getPositionAt(time));
  }
}
