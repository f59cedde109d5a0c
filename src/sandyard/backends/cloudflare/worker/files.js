// The file calls that sandyard.backends.hosted.remote describes.
import { Buffer } from "node:buffer";
import { createHash } from "node:crypto";
import { posix } from "node:path";
import { Refusal } from "./answers.js";

const MOST_NAME = 255;

const failure = (code) => Object.assign(new Error(code), { code });
const isErrno = (error) => /^E[A-Z]+$/.test(error?.code ?? "");

/** As fnmatch does, with no special place for dots. It never goes back further than the last star. */
function matcher(glob) {
  const parts = Array.from(glob.matchAll(/\[([!^]?)(\]?[^\]]*)\]|\\?(.)/gsu), ([whole, not, set, plain]) => {
    if (whole === "*") return null;
    if (!set) return (letter) => whole === "?" || letter === plain;
    const ranges = Array.from(set.matchAll(/(.)(?:-(.))?/gsu));
    return (letter) => ranges.some(([, low, high]) => low <= letter && letter <= (high ?? low)) !== Boolean(not);
  });
  return (name) => {
    const letters = [...name];
    let [part, at, star, from] = [0, 0, -1, 0];
    while (at < letters.length) {
      if (parts[part] === null) [star, from] = [part++, at];
      else if (parts[part]?.(letters[at])) [part, at] = [part + 1, at + 1];
      else if (star >= 0) [part, at] = [star + 1, ++from];
      else return false;
    }
    return parts.slice(part).every((each) => each === null);
  };
}

export class Files {
  constructor(workspace, clock) {
    Object.assign(this, { workspace, fs: workspace.fs, clock });
  }

  async #about(path, work) {
    try {
      return await work();
    } catch (error) {
      throw isErrno(error) ? new Refusal(422, await this.#errno(error, path), error.message, path) : error;
    }
  }

  /** The Workspace says ENOENT also where a file stands in the way. */
  async #errno(error, path) {
    for (let above = posix.dirname(path); error.code === "ENOENT" && above !== "/"; above = posix.dirname(above))
      if ((await this.#find(above, "stat"))?.isFile) return "ENOTDIR";
    return error.code;
  }

  #find(path, how = "lstat") {
    return this.fs[how](path).catch((error) => (error.code === "ENOENT" ? null : Promise.reject(error)));
  }

  mustBeFolder(path) {
    return this.#about(path, async () => {
      if (!(await this.fs.stat(path)).isDirectory) throw failure("ENOTDIR");
    });
  }

  async #node(path, below, how = "lstat") {
    const { isDirectory, isSymbolicLink, mode, size, mtime, inode } = await this.fs[how](path);
    const kind = isSymbolicLink ? "symlink" : isDirectory ? "directory" : "file";
    const target = isSymbolicLink ? await this.fs.readlink(path) : "";
    return { below, kind, mode: mode & 0o7777, size, mtime: Math.floor(mtime), inode, target };
  }

  walk({ path, depth, pattern, limit, follow }) {
    return this.#about(path, async () => {
      const nodes = [await this.#node(path, "", follow ? "stat" : "lstat")];
      const matches = matcher(pattern ?? "*");
      const descend = async (folder, left) => {
        for (const { name, isDirectory } of await this.fs.readdir(posix.join(path, folder))) {
          if (nodes.length > limit) return;
          const below = posix.join(folder, name);
          if (matches(name)) nodes.push(await this.#node(posix.join(path, below), below));
          if (isDirectory && left > 1) await descend(below, left - 1);
        }
      };
      if (depth && nodes[0].kind === "directory") await descend("", depth);
      return { nodes };
    });
  }

  async read({ pieces }) {
    const data = [];
    for (const { path, offset, length } of pieces) {
      const stream = await this.#about(path, () => this.fs.readFile(path, { byteOffset: offset, byteLength: length }));
      data.push(Buffer.from(await new Response(stream).arrayBuffer()).toString("base64"));
    }
    return { data };
  }

  async apply({ steps }) {
    const changed = [];
    for (const step of steps) {
      try {
        if (step.path.split("/").some((name) => Buffer.byteLength(name) > MOST_NAME)) throw failure("ENAMETOOLONG");
        changed.push((await this.#actions[step.action](step)) ?? true);
      } catch (error) {
        if (!isErrno(error)) throw error;
        return { changed: [...changed, false], errno: await this.#errno(error, step.path) };
      }
    }
    return { changed, errno: null };
  }

  async #toReplace(path) {
    const old = await this.#find(path);
    if (old?.isDirectory) throw failure("EISDIR");
    return old;
  }

  async append(path, bytes) {
    const old = await this.#find(path);
    if (old) this.workspace.provider().writeRangeSync(path, bytes, old.size);
    else await this.fs.writeFile(path, bytes, { mode: 0o600 });
  }

  /** A subclass whose `append` keeps the bytes elsewhere writes them to `path` in this, and drops them in the next. */
  async gather(path) {}

  async discard(path) {}

  #actions = {
    folder: async ({ path, mode }) => {
      if ((await this.#find(path, "stat"))?.isDirectory) return false;
      await this.fs.mkdir(posix.dirname(path), { recursive: true }).catch((error) => {
        if (error.code !== "EEXIST") throw error;
      });
      await this.fs.mkdir(path, { mode });
    },
    // The Workspace cannot set a time, but chmod notes what its clock says.
    stamp: ({ path, mode, mtime }) => {
      this.clock.fixed = mtime;
      const done = this.fs.chmod(path, mode);
      this.clock.fixed = null;
      return done;
    },
    append: ({ other, data }) => this.append(other, Buffer.from(data, "base64")),
    publish: async ({ path, other, mode, mtime, sha256 }) => {
      const [old, hash] = [await this.#toReplace(path), createHash("sha256")];
      await this.gather(other);
      for await (const piece of await this.fs.readFile(other)) hash.update(piece);
      if (hash.digest("hex") !== sha256) throw failure("EBADMSG");
      await this.#actions.stamp({ path: other, mode: mode ?? (old?.isFile ? old.mode : 0o644), mtime });
      await this.fs.rename(other, path);
    },
    link: async ({ path, other }) => {
      if (await this.#toReplace(path)) await this.fs.rm(path);
      await this.fs.symlink(other, path);
    },
    move: ({ path, other }) => this.fs.rename(path, other),
    remove: ({ path }) => this.fs.rm(path),
    erase: async ({ path }) => {
      await this.discard(path);
      await this.fs.rm(path, { recursive: true, force: true });
    },
  };
}
