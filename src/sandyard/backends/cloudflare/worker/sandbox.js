import { Workspace } from "@cloudflare/computer";
import { DurableObject } from "cloudflare:workers";
import { Refusal, answer, unknownCall } from "./answers.js";
import { Attached } from "./attached.js";
import { Files } from "./files.js";
import { Processes } from "./processes.js";
import { runInShell } from "./shell.js";

const WORKDIR = "/workspace";
const REMEMBERED = 7 * 86400_000; // that it expired, if no server deletes it

const CALLS = {
  files: ["walk", "read", "apply"],
  processes: ["start", "wait", "kill", "output"],
};

/**
 * One sandbox. Its `life` is { mark, id, boot, deadline, object }, and once it has expired all that is left of it.
 * With an `object`, its files are that one's, and so are not among what it erases.
 */
export class Sandbox extends DurableObject {
  #open = null; // made on demand, since a Workspace writes its tables even for an ID that nobody created

  get #life() {
    return this.ctx.storage.kv.get("life");
  }

  get #parts() {
    if (this.#open) return this.#open;
    const { ctx, env } = this;
    const clock = { fixed: null };
    const workspace = new Workspace({ storage: ctx.storage, now: () => clock.fixed ?? Date.now() });
    const [own, object] = [new Files(workspace, clock), this.#life?.object];
    const files = object ? new Attached(env, object, own) : own;
    const processes = new Processes(runInShell.bind(null, ctx, env), ctx.storage.kv, files);
    return (this.#open = { workspace, files, processes });
  }

  /** How the shell's isolate reaches the files. It is given nothing else. */
  async __getWorkspaceStub() {
    if (this.#mustLive().object) return this.#parts.files.forShell(() => this.#mustLive());
    await this.#parts.workspace.ready();
    return this.#parts.workspace.stub();
  }

  /** Tells another bridge, which has a binding to this class, that this is not for it to attach. */
  isSandyards() {
    return true;
  }

  #mustLive() {
    const life = this.#life;
    if (!life || life.deadline <= Date.now()) throw new Refusal(410, "gone", "the sandbox has ended");
    return life;
  }

  #alone(work) {
    return this.ctx.blockConcurrencyWhile(work);
  }

  async #erase() {
    this.#open?.processes.abandon();
    this.#open = null;
    await this.ctx.storage.deleteAlarm();
    await this.ctx.storage.deleteAll();
  }

  async #liveUntil(life, moment) {
    const deadline = Math.ceil(moment); // an alarm counts in whole milliseconds
    this.ctx.storage.kv.put("life", { ...life, deadline });
    await this.ctx.storage.setAlarm(deadline);
  }

  #create({ mark, id, seconds }, object) {
    return this.#alone(async () => {
      await this.env.REGISTERS.getByName(mark).add(id); // first, so that nothing is ever unlisted
      if (this.#life?.deadline <= Date.now()) await this.#erase();
      const life = this.#life ?? { mark, id, boot: crypto.randomUUID(), object };
      await this.#liveUntil(life, Date.now() + seconds * 1000);
      await this.#parts.workspace.fs.mkdir(WORKDIR, { recursive: true });
      await this.#parts.workspace.fs.mkdir("/tmp", { recursive: true });
      return { boot: life.boot, workdir: WORKDIR };
    });
  }

  async #attach(body) {
    const workdir = await new Attached(this.env, body.object).workdir();
    return { ...(await this.#create(body, body.object)), workdir };
  }

  #delete({ mark, id }) {
    return this.#alone(async () => {
      const existed = Boolean(this.#life);
      await this.#erase();
      return { existed: (await this.env.REGISTERS.getByName(mark).remove(id)) || existed };
    });
  }

  async alarm() {
    const life = this.#life;
    if (!life) return;
    // An alarm that is set again for the moment that it rang for never rings.
    if (Date.now() < life.deadline) return this.ctx.storage.setAlarm(Math.max(life.deadline, Date.now() + 100));
    if (Date.now() >= life.deadline + REMEMBERED) return void (await this.#delete(life));
    await this.#alone(async () => {
      await this.#erase();
      this.ctx.storage.kv.put("life", life);
      await this.ctx.storage.setAlarm(life.deadline + REMEMBERED);
    });
  }

  async #dispatch(call, body) {
    if (["create", "attach", "extend"].includes(call) && !(body.seconds > 0))
      throw new Refusal(400, "bad_body", "it needs a number of seconds");
    if (call === "create") return this.#create(body);
    if (call === "attach") return this.#attach(body);
    if (call === "delete") return this.#delete(body);
    if (call === "find") return { left: this.#life ? (this.#life.deadline - Date.now()) / 1000 : null };
    const life = this.#mustLive();
    if (call === "extend") return this.#liveUntil(life, Math.max(life.deadline, Date.now() + body.seconds * 1000));
    const part = Object.keys(CALLS).find((name) => CALLS[name].includes(call));
    if (!part) throw unknownCall();
    try {
      return await this.#parts[part][call](body);
    } finally {
      if (call === "wait") this.#mustLive();
    }
  }

  call(call, body) {
    return answer(async () => Response.json((await this.#dispatch(call, body)) ?? {}));
  }
}
