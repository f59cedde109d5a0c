// Sandyard's bridge. Every call is POST /v1/MARK/CALL or /v1/MARK/SANDBOX/CALL, with JSON both ways.
import { createHash, timingSafeEqual } from "node:crypto";
import { Refusal, answer, unknownCall } from "./answers.js";
import { look } from "./attached.js";

export { WorkspaceServiceProxy } from "@cloudflare/computer";
export { Register } from "./register.js";
export { Sandbox } from "./sandbox.js";

const LEAST_KEY = 32;
const MOST_BODY = 16 << 20;
const ROUTE = /^\/v1\/([\w-]{1,64})(?:\/([\w-]{1,64}))?\/([a-z]+)$/;

const digest = (text) => createHash("sha256").update(text).digest();

function admit(request, key) {
  if ((key ?? "").length < LEAST_KEY) {
    const fix = "set it with `wrangler secret put BRIDGE_KEY`";
    throw new Refusal(403, "no_key", `the Worker has no BRIDGE_KEY of ${LEAST_KEY} characters or more; ${fix}`);
  }
  if (!timingSafeEqual(digest(request.headers.get("Authorization") ?? ""), digest(`Bearer ${key}`)))
    throw new Refusal(401, "wrong_key", "that is not the Worker's BRIDGE_KEY");
}

async function route(request, env) {
  admit(request, env.BRIDGE_KEY);
  const [, mark, id, call] = ROUTE.exec(new URL(request.url).pathname) ?? [];
  if (request.method !== "POST" || !mark || !(id || ["list", "look"].includes(call))) throw unknownCall();
  if (!(Number(request.headers.get("Content-Length") ?? NaN) <= MOST_BODY))
    throw new Refusal(413, "too_large", "a call needs a Content-Length of at most 16 MiB");
  const body = await request.json().catch(() => null);
  if (!body) throw new Refusal(400, "bad_body", "the body is not a JSON object");
  if (!id && call === "look") return Response.json((await look(env, body.object)) ?? {});
  if (!id) return Response.json(await env.REGISTERS.getByName(mark).list(body.after ?? "", body.limit));
  return env.SANDBOXES.getByName(`${mark}/${id}`).call(call, { ...body, mark, id });
}

export default { fetch: (request, env) => answer(() => route(request, env)) };
