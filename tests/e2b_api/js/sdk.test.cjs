// The JavaScript SDKs, with nothing but their variables set.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const e2b = require("e2b");
const { Sandbox } = e2b;

async function until(condition) {
  for (let tries = 0; !(await condition()); tries++) {
    assert.ok(tries < 1500, "the condition never came true");
    await new Promise((done) => setTimeout(done, 20));
  }
}

test("lifecycle", async () => {
  const metadata = { "a b": "c&d" };
  const sbx = await Sandbox.create({ metadata, envs: { V: "x" }, timeoutMs: 100_000 });
  await sbx.setTimeout(50_000);
  const info = await sbx.getInfo();
  assert.deepEqual([info.metadata, info.state, info.endAt - Date.now() <= 50_000], [metadata, "running", true]);
  await sbx.files.write("f", "kept");
  assert.deepEqual([await sbx.pause(), await sbx.pause(), await sbx.isRunning()], [true, false, false]);
  const paused = await Sandbox.list({ query: { metadata, state: ["paused"] } }).nextItems();
  assert.deepEqual(paused.map((each) => each.sandboxId), [sbx.sandboxId]);
  const again = await Sandbox.connect(sbx.sandboxId);
  const snapshot = await again.createSnapshot();
  for (const copy of [await Sandbox.create(snapshot.snapshotId), ...(await again.fork())]) {
    assert.equal((await copy.commands.run("cat f; echo $V")).stdout, "keptx\n");
    await copy.kill();
  }
  assert.equal((await Sandbox.listSnapshots().nextItems()).length, 1);
  assert.equal(await Sandbox.deleteSnapshot(snapshot.snapshotId), true);
  assert.ok((await again.getMetrics())[0].memUsed > 0);
  await again.updateNetwork({ allowOut: ["a.invalid"], denyOut: [e2b.ALL_TRAFFIC] });
  assert.deepEqual((await again.getInfo()).network.allowOut, ["a.invalid"]);
  assert.deepEqual([await Sandbox.kill(sbx.sandboxId), await Sandbox.kill(sbx.sandboxId)], [true, false]);
  await assert.rejects(sbx.getInfo(), e2b.SandboxNotFoundError);
  await assert.rejects(sbx.commands.run("true"), /not running|not found/);
  await assert.rejects(sbx.files.read("f"), e2b.TimeoutError);
  await assert.rejects(Sandbox.create({ apiKey: "e2b_" + "0".repeat(40) }), e2b.AuthenticationError);
});

test("commands and terminals", async () => {
  const sbx = await Sandbox.create();
  assert.equal((await sbx.commands.run("whoami; sudo whoami")).stdout, "user\nroot\n");
  await assert.rejects(sbx.commands.run("echo no >&2; exit 3"), { exitCode: 3, stderr: "no\n" });
  await assert.rejects(sbx.commands.run("sleep 600", { timeoutMs: 300 }), e2b.TimeoutError);
  const cat = await sbx.commands.run("cat", { background: true, stdin: true });
  await cat.disconnect();
  assert.ok((await sbx.commands.list()).some((each) => each.pid === cat.pid));
  const again = await sbx.commands.connect(cat.pid);
  await sbx.commands.sendStdin(cat.pid, "é🙂");
  await sbx.commands.closeStdin(cat.pid);
  assert.equal((await again.wait()).stdout, "é🙂");
  const sleeper = await sbx.commands.run("sleep 600", { background: true });
  assert.deepEqual([await sleeper.kill(), await sleeper.kill()], [true, false]);
  await assert.rejects(sleeper.wait(), e2b.CommandExitError);

  let seen = "";
  const terminal = await sbx.pty.create({ rows: 24, cols: 80, onData: (data) => (seen += Buffer.from(data)) });
  await sbx.pty.resize(terminal.pid, { rows: 50, cols: 132 });
  await sbx.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(seen, /50 132/);

  await sbx.git.init("repo", { initialBranch: "main" });
  assert.equal((await sbx.git.status("repo")).currentBranch, "main");
  await sbx.kill();
});

test("files", async () => {
  const sbx = await Sandbox.create(), events = [];
  const data = require("node:crypto").randomBytes(1_000_000), name = 'd/资料 "q".bin';
  assert.deepEqual([await sbx.files.makeDir("d"), await sbx.files.makeDir("d")], [true, false]);
  const watch = await sbx.files.watchDir("d", (event) => events.push(`${event.type} ${event.name}`));
  for (const options of [{}, { gzip: true }, { useOctetStream: true }]) {
    await sbx.files.write(name, new Blob([data]), { ...options, metadata: { k: "v" } });
    assert.ok(data.equals(await sbx.files.read(name, { format: "bytes" })));
  }
  await until(() => events.includes('write 资料 "q".bin'));
  await watch.stop();
  const info = await sbx.files.getInfo(name);
  assert.deepEqual([info.size, info.owner, info.metadata, info.type], [1_000_000, "user", { k: "v" }, "file"]);
  await sbx.files.write([{ path: 'e/"a"', data: "" }, { path: "/tmp/b", data: "b" }]);
  assert.deepEqual([await sbx.files.read('e/"a"'), await sbx.files.read("/tmp/b")], ["", "b"]);
  await sbx.files.rename("e", "d/e");
  assert.equal((await sbx.files.list("d", { depth: 2 })).length, 3);
  assert.equal(await (await fetch(await sbx.downloadUrl("/tmp/b", { useSignatureExpiration: 60 }))).text(), "b");
  await sbx.files.remove("d");
  assert.equal(await sbx.files.exists("d"), false);
  await assert.rejects(sbx.files.read("d"), e2b.FileNotFoundError);
  await assert.rejects(sbx.files.list("d"), e2b.FileNotFoundError);
  await sbx.kill();
});

test("code", async () => {
  const sbx = await require("@e2b/code-interpreter").Sandbox.create();
  await sbx.runCode("x = 41");
  const done = await sbx.runCode("print('hi'); x + 1");
  assert.deepEqual([done.text, done.logs.stdout, done.executionCount], ["42", ["hi\n"], 2]);
  const context = await sbx.createCodeContext();
  assert.equal((await sbx.runCode("x", { context })).error.name, "NameError");
  await sbx.removeCodeContext(context);
  assert.equal((await sbx.listCodeContexts()).length, 1);
  await sbx.kill();
});
