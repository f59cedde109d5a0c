import { SHELL_RUNTIME_MODULES, assembleShellModules } from "@cloudflare/computer/backends/worker-shell";
import { Buffer } from "node:buffer";

// The library's own killExec does nothing: each call gets a new entrypoint, which knows of no command.
// So the kill is awaited from within the call that runs it.
const MAIN = `
import { ShellWorker } from "./shell.js";
export class Shell extends ShellWorker {
  async run(input, killed) {
    const running = this.exec(input);
    const kill = () => this.killExec({ id: input.id, signal: "SIGKILL" });
    killed().then(kill, kill);
    return new Response((await running).events).text();
  }
}`;

/** Runs a command in the sandbox's own isolate, which has no network and no binding but its files. */
export async function runInShell(ctx, env, input, killed) {
  const props = { binding: "SANDBOXES", id: ctx.id.toString(), name: ctx.id.name };
  const worker = env.LOADER.get(`shell:${props.id}`, () => ({
    compatibilityDate: "2026-06-17",
    compatibilityFlags: ["nodejs_compat"],
    mainModule: "main.js",
    modules: { ...assembleShellModules(), ...SHELL_RUNTIME_MODULES, "main.js": { js: MAIN } },
    env: { HOST: ctx.exports.WorkspaceServiceProxy({ props }) },
    globalOutbound: null,
  }));
  const lines = await worker.getEntrypoint("Shell").run(input, () => killed);
  const events = lines.trim().split("\n").map(JSON.parse);
  const values = (name) => events.filter((event) => event.name === name).map((event) => event.value);
  const [exitCode] = values("exit");
  if (!Number.isInteger(exitCode)) throw new Error("the shell gave no exit code");
  return { exitCode, stdout: Buffer.from(values("stdout").join("")), stderr: Buffer.from(values("stderr").join("")) };
}
