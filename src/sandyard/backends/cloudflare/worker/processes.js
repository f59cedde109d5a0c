import { Buffer } from "node:buffer";
import { Refusal } from "./answers.js";

const PIECE = 1 << 20; // a stored value can have 2 MB
const STREAMS = ["stdout", "stderr"];
const LONGEST_TIMER = 2 ** 31 - 1;

/** Starts each process ID once. A record that has not ended, of a process that is not running here, is lost. */
export class Processes {
  #running = new Map();
  #abandoned = false;

  constructor(shell, kv, files) {
    Object.assign(this, { shell, kv, files });
  }

  #record(process) {
    const record = this.kv.get(`process/${process}`);
    if (!record) throw new Refusal(404, "unknown_process", "it was never started");
    return record;
  }

  async start({ process, launch }) {
    if (launch && !this.kv.get(`process/${process}`)) await this.files.mustBeFolder(launch.cwd);
    if (launch && !this.kv.get(`process/${process}`)) {
      // No call leaves a Durable Object before its writes are durable, so the shell cannot get ahead of this.
      this.kv.put(`process/${process}`, { status: "running" });
      const run = { why: null, kill: Promise.withResolvers() };
      run.done = this.#run(process, launch, run)
        .catch((error) => console.error(`${process} is lost: ${error}`))
        .finally(() => this.#running.delete(process));
      this.#running.set(process, run);
    }
    this.#record(process);
  }

  async #run(process, { command, cwd, env, stdin, timeout, maxOutput }, run) {
    const timer = timeout && setTimeout(() => this.#end(process, "timed_out"), Math.min(timeout * 1000, LONGEST_TIMER));
    try {
      const input = { id: process, command, cwd, env, stdin: new Uint8Array(Buffer.from(stdin, "base64")) };
      const result = await this.shell(input, run.kill.promise);
      if (this.#abandoned) return;
      const sizes = {};
      for (const stream of STREAMS) {
        sizes[stream] = result[stream].length;
        for (let at = 0; at < sizes[stream]; at += PIECE)
          this.kv.put(`output/${process}/${stream}/${at / PIECE}`, new Uint8Array(result[stream].subarray(at, at + PIECE)));
      }
      const exitCode = result.exitCode & 255; // with 0, it was done before the kill
      const ending = run.why && exitCode ? { status: run.why } : { status: "exited", exitCode };
      this.kv.put(`process/${process}`, { ...ending, sizes, maxOutput, endedAt: Date.now() / 1000 });
    } finally {
      if (timer) clearTimeout(timer);
      run.kill.resolve();
    }
  }

  #end(process, why) {
    const run = this.#running.get(process);
    if (run) run.why ??= why;
    run?.kill.resolve();
    return run?.done;
  }

  async #linger(process, seconds) {
    let timer;
    const later = new Promise((resolve) => (timer = setTimeout(resolve, seconds * 1000)));
    await Promise.race([this.#running.get(process)?.done, later]);
    clearTimeout(timer);
  }

  async wait({ process, seconds, start }) {
    await this.#linger(process, seconds);
    const record = this.#record(process);
    if (record.status === "running") return { status: this.#running.has(process) ? "running" : "lost" };
    const starts = STREAMS.map((stream) => [stream, this.output({ process, stream, offset: 0, length: start }).data]);
    return { ...record, starts: Object.fromEntries(starts) };
  }

  async kill({ process }) {
    this.#record(process);
    await this.#end(process, "cancelled");
  }

  output({ process, stream, offset, length }) {
    const first = Math.floor(offset / PIECE);
    const pieces = [first, first + 1].map((at) => this.kv.get(`output/${process}/${stream}/${at}`) ?? Buffer.alloc(0));
    return { data: Buffer.concat(pieces).toString("base64", offset % PIECE, (offset % PIECE) + length) };
  }

  abandon() {
    this.#abandoned = true;
    for (const process of this.#running.keys()) this.#end(process, "cancelled");
  }
}
