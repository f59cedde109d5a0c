// Writes api.d.ts from the running server's OpenAPI document.
import { writeFileSync } from "node:fs";
import openapiTS, { astToString } from "openapi-typescript";
import ts from "typescript";

const headers = { Authorization: `Bearer ${process.env.SANDYARD_API_KEY}` };
const document = await (await fetch(`${process.env.SANDYARD_URL}/openapi.json`, { headers })).json();
const types = await openapiTS(document, {
  defaultNonNullable: false, // a request may leave out a field that has a default
  transform: (schema) => (schema.format === "binary" ? ts.factory.createTypeReferenceNode("Blob") : undefined),
});
writeFileSync("api.d.ts", astToString(types));
