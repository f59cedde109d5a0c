// A Durable Object of the user's own class, which has a Workspace. Only its files are used: the rest of a
// Workspace, such as git and the runtime, acts with that object's network and credentials.
import { RpcTarget } from "cloudflare:workers";
import { createHash } from "node:crypto";
import { Refusal } from "./answers.js";
import { Files } from "./files.js";

const OWN_BINDINGS = ["SANDBOXES", "REGISTERS"];
const WORKDIR = "/workspace";
const SHELL_CALLS =
  "readFile writeFile exists stat statOrNull lstat lstatOrNull readlink readdir mkdir rm rename chmod symlink";

const notAttachable = (why) => new Refusal(422, "not_attachable", why);
const isNamespace = (value) => Object.prototype.toString.call(value) === "[object DurableObjectNamespace]";

function objectAt(env, { binding, name, id } = {}) {
  if (OWN_BINDINGS.includes(binding)) throw notAttachable("that binding leads to Sandyard's own objects");
  const bindings = Object.keys(env).filter((each) => isNamespace(env[each]) && !OWN_BINDINGS.includes(each));
  if (!bindings.includes(binding)) {
    const has = bindings.length ? `, only ${bindings.join(", ")}` : "";
    const fix = "add it to the bridge's wrangler.json, and deploy that again";
    throw notAttachable(`the Worker has no Durable Object binding ${binding}${has}; ${fix}`);
  }
  if (typeof name === "string") return env[binding].getByName(name);
  try {
    return env[binding].get(env[binding].idFromString(id));
  } catch {
    throw notAttachable(`that is not the ID of an object of ${binding}`);
  }
}

/** This is the method that withWorkspace gives a class, and that the library's own getWorkspace calls. */
const workspaceOf = (object) => object.__getWorkspaceStub();

async function withFs(workspace, work) {
  try {
    return await work(workspace.fs);
  } finally {
    workspace[Symbol.dispose]();
  }
}

const workdirOf = async (fs) => ((await fs.statOrNull(WORKDIR))?.isDirectory ? WORKDIR : "/");

/** Refuses an object that cannot be attached. It writes nothing, but the object's constructor runs. */
export async function look(env, address) {
  const object = objectAt(env, address);
  const workspace = await workspaceOf(object).catch((error) => {
    if (error.retryable || error.overloaded) throw error;
    const fix = "its class needs withWorkspace from @cloudflare/computer";
    throw notAttachable(`it gave no Workspace (${String(error.message).slice(0, 200)}); ${fix}`);
  });
  await withFs(workspace, async (fs) => {
    if (await object.isSandyards().catch(() => false)) throw notAttachable("it is a sandbox that Sandyard made");
    if (!(await fs.stat(`/${crypto.randomUUID()}`).catch((error) => error.code)))
      throw notAttachable("its errors lose their codes on the way; give its Worker the bridge's compatibility_date");
    // Every name leads to an object, so this is all that can catch one that is misspelt.
    if (!(await fs.readdir("/")).length)
      throw notAttachable("its Workspace is empty, like that of any unused name; check the name, or write a file");
  });
}

/** Another object's Workspace cannot append or set a time. So an upload is put together in `staging`, and then sent. */
class RemoteFiles extends Files {
  constructor(fs, staging) {
    super({ fs }, {});
    this.staging = staging;
  }

  #staged = (path) => `/${createHash("sha256").update(path).digest("hex")}`;

  append(path, bytes) {
    return this.staging.append(this.#staged(path), bytes);
  }

  async discard(path) {
    await this.staging.fs.rm(this.#staged(path), { force: true });
  }

  async gather(path) {
    await this.fs.writeFile(path, await this.staging.fs.readFile(this.#staged(path)), { mode: 0o600 });
    await this.discard(path);
  }
}

/** Asks at each call whether the sandbox lives, so that no command changes a file after its end. */
class ShellFs extends RpcTarget {
  #fs;
  #mustLive;

  constructor(fs, mustLive) {
    super();
    this.#fs = fs;
    this.#mustLive = mustLive;
  }

  static {
    for (const call of SHELL_CALLS.split(" "))
      this.prototype[call] = async function (...given) {
        this.#mustLive();
        return this.#fs[call](...given);
      };
  }
}

class NotServed extends RpcTarget {
  cli() {
    throw new Error("an attached object gives only its files");
  }

  publish() {
    this.cli();
  }
}

class ShellWorkspace extends RpcTarget {
  #workspace;
  #fs;

  constructor(workspace, mustLive) {
    super();
    this.#workspace = workspace;
    this.#fs = new ShellFs(workspace.fs, mustLive);
  }

  get fs() {
    return this.#fs;
  }

  static {
    for (const part of ["git", "assets", "artifacts"])
      Object.defineProperty(this.prototype, part, { get: () => new NotServed() });
  }

  [Symbol.dispose]() {
    this.#workspace[Symbol.dispose]();
  }
}

/** Has the calls of `Files`. Each connects anew, since a restart of the object breaks its stubs for good. */
export class Attached {
  constructor(env, address, staging) {
    this.open = () => workspaceOf(objectAt(env, address));
    for (const call of ["walk", "read", "apply", "mustBeFolder"])
      this[call] = async (given) => withFs(await this.open(), (fs) => new RemoteFiles(fs, staging)[call](given));
  }

  async workdir() {
    return withFs(await this.open(), workdirOf);
  }

  async forShell(mustLive) {
    return new ShellWorkspace(await this.open(), mustLive);
  }
}
