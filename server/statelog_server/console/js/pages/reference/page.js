// The OpenAPI document as a page.

import { Badge, Card } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { Table } from "../../components/table.js";
import { html } from "../../lib/preact.js";
import { useApi } from "../../lib/use-api.js";

export function ReferencePage() {
  return html`<div class="row"><h1 class="grow">HTTP API</h1><a href="openapi.json">openapi.json</a></div>
    <p class="faint">With tokens, send <code>Authorization: Bearer TOKEN</code>. Each error is <code>{"error": {"code", "message"}}</code>.</p>
    <${Loaded} from=${useApi("openapi.json")}>${({ paths, components }) => {
      const routes = Object.entries(paths).flatMap(([path, methods]) =>
        Object.entries(methods).map(([method, route]) => ({ path, method, ...route })),
      );
      return html`<div class="stack">${[...Map.groupBy(routes, (route) => route.tags?.[0] ?? "other")].map(
        ([tag, own]) => html`
        <${Card} title=${tag[0].toUpperCase() + tag.slice(1)}>${own.map((route) => html`<${Route} route=${route} schemas=${components.schemas} />`)}<//>`,
      )}
      </div>`;
    }}<//>`;
}

const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? html`<code>${part}</code>` : part));

function Route({ route, schemas }) {
  const resolved = (schema) => schemas[schema?.$ref?.split("/").pop()] ?? schema ?? {};
  function typeOf(given) {
    const schema = resolved(given);
    if (schema.anyOf)
      return schema.anyOf
        .map(typeOf)
        .filter((name) => name !== "null")
        .join(" or ");
    if (schema.properties) return `{${Object.keys(schema.properties).join(", ")}}`;
    return (
      schema.enum?.join(" | ") ?? (schema.items ? `list of ${typeOf(schema.items)}` : (schema.type ?? "any"))
    );
  }
  const body = resolved(route.requestBody?.content["application/json"]?.schema);
  const answer = resolved(route.responses["200"]?.content?.["application/json"]?.schema);
  const fields = [
    ...(route.parameters ?? []),
    ...Object.entries(body.properties ?? {}).map(([name, schema]) => ({
      name,
      schema,
      in: "body",
      required: body.required?.includes(name),
    })),
  ];
  const columns = [
    ["Name", (field) => html`<code>${field.name}</code>${field.required && " *"}`, "tight"],
    ["In", (field) => field.in],
    ["Type", (field) => typeOf(field.schema)],
    ["Default", (field) => JSON.stringify(field.schema.default ?? undefined)],
    ["Meaning", (field) => field.description ?? field.schema.description, "wide"],
  ];
  const [gist, ...more] = (route.description ?? route.summary).split("\n\n").map(withCode);
  return html`<details class="entry">
    <summary><${Badge} tone=${route.method === "get" ? "accent" : "good"}>${route.method.toUpperCase()}<//> <code>${route.path}</code> <span class="faint">${gist}</span></summary>
    ${more.map((text) => html`<p>${text}</p>`)}
    <${Table} labelled columns=${columns} rows=${fields} empty="No parameters." />
    ${answer.properties && html`<p>Answers with <code>${typeOf(answer)}</code></p>`}
  </details>`;
}
