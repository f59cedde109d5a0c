// Calls the server. Each call carries both halves of the session: the cookie, and the secret that only this origin has.

const SECRET = "sandyard.secret";
const TENANT = "sandyard.tenant";

export const session = { visitor: null, tenant: null, skew: 0, onEnd: () => {} };
export const can = (permission) => session.visitor.permissions.includes(permission);
export const now = () => Date.now() + session.skew;

export class ApiError extends Error {
  constructor({ message, ...rest }) {
    super(message);
    Object.assign(this, rest);
  }
}

/** A byte of a name that is not UTF-8 comes as a lone surrogate, and goes back as that byte. */
const escape = (text) =>
  String(text).replace(/./gsu, (one) =>
    /\p{Surrogate}/u.test(one) ? `%${one.charCodeAt(0).toString(16).slice(2)}` : encodeURIComponent(one),
  );

/** A tag for a route, whose values each stay one segment. */
export const at = (parts, ...values) => String.raw(parts, ...values.map(escape));

function target(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value].flat().filter((each) => each != null && each !== "").map((each) => `${name}=${escape(each)}`),
  );
  return pairs.length ? `${path}?${pairs.join("&")}` : path;
}

async function send(method, url, { body, signal, headers } = {}) {
  const all = { "Sandyard-Console": localStorage.getItem(SECRET) ?? "none", ...headers };
  if (body) all["Content-Type"] = "application/json";
  let answer;
  try {
    answer = await fetch(url, { method, signal, headers: all, body: body && JSON.stringify(body) });
  } catch (error) {
    throw signal?.aborted ? error : new ApiError({ code: "OFFLINE", message: "the server does not answer" });
  }
  if (answer.ok) return answer;
  const other = { code: "OFFLINE", message: `something in front of the server answered ${answer.status}` };
  throw new ApiError((await answer.json().catch(() => null))?.error ?? other);
}

export async function open(method, path, { query, everyTenant, ...options } = {}) {
  const headers = { ...options.headers, ...(everyTenant ? {} : { "Sandyard-Tenant": session.tenant }) };
  try {
    return await send(method, target(`/v1${path}`, query), { ...options, headers });
  } catch (error) {
    if (error.code === "UNAUTHENTICATED" && session.visitor) session.onEnd(error);
    throw error;
  }
}

export const get = async (path, query, options) => (await open("GET", path, { query, ...options })).json();

const refusedForNow = new Map(); // request IDs, since an approval holds only for a repeat under the same one
const newId = () => `req_${[...crypto.getRandomValues(new Uint32Array(3))].map((n) => n.toString(16).padStart(8, 0)).join("")}`;

/**
 * With no answer it is sent once more, under the same request ID, so that it cannot act twice.
 * A refusal of the second try, as by a server that is starting, says nothing of the first.
 */
export async function change(method, path, body, options) {
  const request = JSON.stringify([session.tenant, method, path, body]);
  const id = refusedForNow.get(request) ?? newId();
  refusedForNow.delete(request);
  let why;
  for (let tries = 0; tries < 2; tries++) {
    try {
      return await (await open(method, path, { ...options, body, headers: { "Idempotency-Key": id } })).json();
    } catch (error) {
      if (["APPROVAL_REQUIRED", "CONFIRMATION_REQUIRED"].includes(error.code)) refusedForNow.set(request, id);
      const answered = error instanceof ApiError && error.code !== "OFFLINE";
      if (answered && (error.effect === "applied" || (!tries && error.effect !== "unknown"))) throw error;
      why = answered ? error.message.replace(/; try again$/, "") : "the server gave no answer";
      if (answered) break;
    }
  }
  const message = `${why}; the request may have taken effect, and \`sandyard describe --request-id ${id}\` tells`;
  throw new ApiError({ code: "OUTCOME_UNKNOWN", message });
}

/** The objects of a stream of JSON lines. */
export async function* lines(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const whole = (rest + piece.value).split("\n");
    rest = whole.pop();
    yield* whole.map((line) => JSON.parse(line));
  }
}

export function actAs(tenant) {
  sessionStorage.setItem(TENANT, (session.tenant = tenant));
}

/** With a ticket or a key it starts a session. With neither it takes up the one that this browser has. */
export async function signIn(credentials) {
  const answer = await send(credentials ? "POST" : "GET", "/console/session", { body: credentials });
  const { secret, ...visitor } = await answer.json();
  if (secret) localStorage.setItem(SECRET, secret);
  Object.assign(session, { visitor, skew: visitor.now * 1000 - Date.now() });
  actAs((!secret && visitor.all_tenants && sessionStorage.getItem(TENANT)) || visitor.tenant);
}

export async function signOut() {
  await send("DELETE", "/console/session").catch((error) => {
    if (error.code !== "UNAUTHENTICATED") throw error;
  });
  localStorage.removeItem(SECRET);
  session.onEnd();
}

export const hasSecret = () => localStorage.getItem(SECRET) !== null;

// Another tab has signed in or out, so this one would show one person's controls and call as another.
addEventListener("storage", (event) => event.key === SECRET && location.reload());
