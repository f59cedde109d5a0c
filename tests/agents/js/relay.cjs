// Makes MCP calls with a TypeScript SDK for a test in Python: one line of JSON in, and one out, for each call.
const readline = require("node:readline");

const { sdk, negotiation, stdio, url, token } = JSON.parse(process.argv[2]);
const { Client, StdioClientTransport, StreamableHTTPClientTransport } =
  sdk === "1.x"
    ? {
        ...require("@modelcontextprotocol/sdk/client/index.js"),
        ...require("@modelcontextprotocol/sdk/client/stdio.js"),
        ...require("@modelcontextprotocol/sdk/client/streamableHttp.js"),
      }
    : { ...require("@modelcontextprotocol/client"), ...require("@modelcontextprotocol/client/stdio") };

async function main() {
  const client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode: negotiation } });
  await client.connect(
    stdio
      ? new StdioClientTransport({ command: stdio[0], args: stdio.slice(1), env: process.env })
      : new StreamableHTTPClientTransport(new URL(url), {
          requestInit: { headers: { Authorization: `Bearer ${token}` } },
        }),
  );
  // The SDK checks results only against the schemas of tools that it has listed.
  console.log(JSON.stringify(await client.listTools()));
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const options = { onprogress: (progress) => console.log(JSON.stringify(progress)) };
    const call = JSON.parse(line);
    const result = sdk === "1.x" ? client.callTool(call, undefined, options) : client.callTool(call, options);
    console.log(JSON.stringify(await result.catch((error) => ({ thrown: String(error) }))));
  }
  await client.close();
}

main();
