// Plays the open job's speech while it is being made. That needs WAV: other formats play once they are whole.

import { stream } from "./api.js";
import { change, hasEnded } from "./state.js";

const LEAD_SECONDS = 0.15; // Playing starts this much behind, so that a late piece leaves no gap.
const SAMPLE_BYTES = 2;
let listener = null;

/** Starts or stops listening to suit the job on the stage. Returns null until sound has come, and then whether it sounds. */
export function followSpeech(job) {
  if (listener && (listener.id !== job?.id || ["canceled", "failed"].includes(job.status))) {
    stopSpeech();
    listener = null;
  }
  if (!listener && job && !hasEnded(job) && job.input.output === "audio" && job.input.output_format === "wav") {
    const started = { id: job.id, stop: new AbortController(), bytes: new Uint8Array(), context: null, nextAt: 0, seconds: 0 };
    listener = started;
    // If this fails, the finished file still plays.
    stream(`v1/jobs/${job.id}/audio`, started.stop.signal, (bytes) => receive(started, bytes)).catch(() => {});
  }
  return listener?.seconds > 0 ? listener.context.state === "running" : null;
}

/** A browser keeps a page silent until its user has pressed something, as after a reload. */
export function toggleSpeech() {
  const { context } = listener;
  return context.state === "running" ? context.suspend() : context.resume();
}

/** The finished file's player goes on from where the listener is, so that it controls all that sounds. */
export function handOver(player) {
  const { context, seconds, nextAt } = listener ?? {};
  if (context && context.state !== "closed") {
    const heard = seconds - Math.max(0, nextAt - context.currentTime);
    const isOver = heard > player.duration - LEAD_SECONDS;
    if (!isOver) player.currentTime = Math.max(0, heard);
    if (!isOver && context.state === "running") player.play().catch(() => {}); // It then shows as paused.
  }
  stopSpeech();
}

function stopSpeech() {
  if (!listener || listener.stop.signal.aborted) return;
  listener.stop.abort();
  listener.context?.close();
}

function receive(listener, bytes) {
  const joined = new Uint8Array(listener.bytes.length + bytes.length);
  joined.set(listener.bytes);
  joined.set(bytes, listener.bytes.length);
  listener.bytes = joined;
  if (listener.context || readHeader(listener)) play(listener);
}

/** Takes the WAV header off the bytes, once all of it has come. Only 16-bit samples are played. */
function readHeader(listener) {
  const text = String.fromCharCode(...listener.bytes.subarray(0, 1024));
  const format = text.indexOf("fmt ");
  let chunk = 12;
  while (chunk + 8 <= text.length && !text.startsWith("data", chunk)) {
    chunk += 8 + new DataView(listener.bytes.buffer).getUint32(chunk + 4, true);
  }
  const samplesAt = chunk + 8;
  if (format < 0 || samplesAt > text.length) return false;
  const header = new DataView(listener.bytes.buffer, format);
  if (header.getUint16(22, true) !== 8 * SAMPLE_BYTES) {
    listener.stop.abort();
    return false;
  }
  listener.channels = header.getUint16(10, true);
  listener.context = new AudioContext({ sampleRate: header.getUint32(12, true) });
  listener.context.onstatechange = () => change();
  listener.bytes = listener.bytes.slice(samplesAt);
  return true;
}

function play(listener) {
  const { context, channels, bytes } = listener;
  const frames = Math.floor(bytes.length / (SAMPLE_BYTES * channels));
  if (frames === 0) return;
  const samples = new Int16Array(bytes.buffer, 0, frames * channels);
  const buffer = context.createBuffer(channels, frames, context.sampleRate);
  for (let channel = 0; channel < channels; channel++) {
    const sample = (_, frame) => samples[frame * channels + channel] / 32768;
    buffer.copyToChannel(Float32Array.from({ length: frames }, sample), channel);
  }
  const source = new AudioBufferSourceNode(context, { buffer });
  const startAt = listener.nextAt > context.currentTime ? listener.nextAt : context.currentTime + LEAD_SECONDS;
  source.connect(context.destination);
  source.start(startAt);
  listener.nextAt = startAt + buffer.duration;
  listener.seconds += buffer.duration;
  listener.bytes = bytes.slice(samples.byteLength);
  change();
}
