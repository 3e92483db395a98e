// JSON values as the server spelled them, and JSON Pointers into them.

// A number that JavaScript would spell differently, such as 1.0 or a large integer.
export class Exact {
  constructor(source) {
    this.source = source;
  }
}

export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) => {
    const differs = typeof value === "number" && context && context.source !== String(value);
    return differs ? new Exact(context.source) : value;
  });
}

export const isContainer = (value) =>
  value !== null && typeof value === "object" && !(value instanceof Exact);

// A value on one line.
export function spelled(value) {
  if (value instanceof Exact) return value.source;
  if (!isContainer(value)) return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(spelled).join(", ")}]`;
  const members = Object.entries(value).map(([key, item]) => `${JSON.stringify(key)}: ${spelled(item)}`);
  return `{${members.join(", ")}}`;
}

export const childPath = (path, key) => `${path}/${key.replaceAll("~", "~0").replaceAll("/", "~1")}`;

export function valueAt(value, path) {
  let inner = value;
  for (const token of path.split("/").slice(1)) {
    const key = token.replaceAll("~1", "/").replaceAll("~0", "~");
    if (!isContainer(inner) || !Object.hasOwn(inner, key)) return undefined;
    inner = inner[key];
  }
  return inner;
}
