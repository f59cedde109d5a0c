// Runs JavaScript cells as a browser's console does: with top-level await, and with `let` declared again.
(async () => {
  const fs = require("fs"), util = require("util");
  const cells = Number(process.env.SANDYARD_CELLS), events = Number(process.env.SANDYARD_EVENTS);
  for (const name of ["KERNEL", "CELLS", "EVENTS"]) delete process.env[`SANDYARD_${name}`];
  const session = new (require("inspector").Session)();
  session.connect();
  const ask = util.promisify(session.post.bind(session));
  const emit = (event) => fs.writeFileSync(events, JSON.stringify(event) + "\n");
  const slot = Symbol.for("sandyard.value");

  async function valueOf({ objectId, value, unserializableValue }) {
    if (!objectId) return unserializableValue ? (0, eval)(unserializableValue) : value;
    const functionDeclaration = 'function () { globalThis[Symbol.for("sandyard.value")] = [this] }';
    await ask("Runtime.callFunctionOn", { objectId, functionDeclaration });
    return globalThis[slot][0];
  }

  async function run(expression) {
    const { result, exceptionDetails } = await ask("Runtime.evaluate", { expression, replMode: true, awaitPromise: true });
    const value = await valueOf(exceptionDetails ? exceptionDetails.exception : result);
    if (exceptionDetails) throw value;
    if (value !== undefined) emit({ type: "display", main: true, formats: { "text/plain": util.inspect(value) } });
  }

  process.on("uncaughtException", console.error);
  process.stdout._handle.setBlocking(true);
  process.stderr._handle.setBlocking(true);
  for await (const line of require("readline").createInterface({ input: new (require("net").Socket)({ fd: cells }) })) {
    const { code, env } = JSON.parse(line), before = { ...process.env };
    Object.assign(process.env, env);
    try {
      await run(code);
    } catch (error) {
      const { name = "Error", message = String(error), stack = "" } = Object(error);
      emit({ type: "error", name, value: message, traceback: String(stack).split("\n    at Session.post")[0] });
    }
    for (const name in env) name in before ? (process.env[name] = before[name]) : delete process.env[name];
    emit({ type: "done" });
  }
})();
