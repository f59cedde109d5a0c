// A whole job, with nothing but the generated types. It prints what it saw as JSON.
import { readFileSync } from "node:fs";
import createClient from "openapi-fetch";
import type { components, operations, paths } from "./api.js";

type Streamed = "run_command" | "run_cell";
type Line<Name extends Streamed> = operations[Name]["responses"][200]["content"]["application/x-ndjson"];

const api = createClient<paths>({
  baseUrl: process.env.SANDYARD_URL,
  headers: { Authorization: `Bearer ${process.env.SANDYARD_API_KEY}` },
});

function dataOf<Data>(answer: { data?: Data; error?: components["schemas"]["ErrorBody"] }): NonNullable<Data> {
  if (!answer.data) throw new Error(answer.error?.error.message);
  return answer.data;
}

async function* linesOf<Name extends Streamed>(body: ReadableStream<BufferSource>): AsyncGenerator<Line<Name>> {
  let unread = "";
  for await (const text of body.pipeThrough(new TextDecoderStream())) {
    const lines = (unread + text).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines) yield JSON.parse(line);
  }
}

const sandbox = dataOf(await api.POST("/v1/sandboxes", { body: { ttl: "5m" } }));
const path = { sandbox: sandbox.sandbox_id };
const seen: Record<string, unknown> = { state: sandbox.state };

dataOf(
  await api.PUT("/v1/sandboxes/{sandbox}/files/archive", {
    params: { path, query: { path: "project" } },
    body: new Blob([readFileSync("project.tar.gz")]),
    bodySerializer: (body) => body,
    headers: { "Content-Type": "application/x-tar" },
  }),
);

// The command goes on only once its first output has arrived here, which shows that it is streamed.
const command = await api.POST("/v1/sandboxes/{sandbox}/exec", {
  params: { path },
  body: { command: "cat project/numbers; until [ -e go ]; do sleep 0.05; done; exit 3", timeout: 60 },
  parseAs: "stream",
});
for await (const line of linesOf<"run_command">(dataOf(command))) {
  if (line.type === "error") throw new Error(line.error.message);
  if (line.type === "end") seen.exit_code = line.process.exit_code;
  if (line.type === "output") {
    seen.output = atob(line.data ?? "");
    dataOf(await api.POST("/v1/sandboxes/{sandbox}/files/mkdir", { params: { path }, body: { path: "go" } }));
  }
}

const code = "print('adding'); sum(map(int, open('project/numbers').read().split()))";
const cell = await api.POST("/v1/sandboxes/{sandbox}/cells", {
  params: { path, header: { "Idempotency-Key": "the-cell" } },
  body: { code, language: "python" as const }, // without `as const`, openapi-fetch loses the type of `parseAs`
  parseAs: "stream",
});
for await (const line of linesOf<"run_cell">(dataOf(cell))) {
  if (line.type === "error") throw new Error(line.error.message);
  if (line.type === "printed") seen.printed = line.text;
  if (line.type === "display") seen.value = line.formats["text/plain"];
  if (line.type === "end") seen.status = line.status;
}

const missing = await api.GET("/v1/sandboxes/{sandbox}/files/stat", { params: { path, query: { path: "missing" } } });
seen.is_missing = missing.error?.error.subtype === "file_not_found";
seen.cleanup = dataOf(await api.DELETE("/v1/sandboxes/{sandbox}", { params: { path } })).cleanup;
console.log(JSON.stringify(seen));

// This never runs. It shows that the types are exact enough to catch mistakes.
export async function mistakes(line: Line<"run_cell">) {
  // @ts-expect-error: a cell needs its code
  await api.POST("/v1/sandboxes/{sandbox}/cells", { params: { path }, body: { language: "python" } });
  // @ts-expect-error: there is no such language
  await api.POST("/v1/sandboxes/{sandbox}/cells", { params: { path }, body: { code: "", language: "cobol" } });
  // @ts-expect-error: an archive needs its destination
  await api.PUT("/v1/sandboxes/{sandbox}/files/archive", { params: { path }, body: new Blob([]) });
  // @ts-expect-error: only some lines have text
  line.text;
  // @ts-expect-error: there is no such subtype
  missing.error?.error.subtype === "file_not_fund";
}
