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

// What JSON cannot hold is logged as {"$sl:TYPE": content}, and a key that is no string as "$sl:key:JSON".
const TAG = "$sl:";
const KEY_TAG = "$sl:key:";

// {tag, type, content} of a tagged value. Undefined for plain JSON.
export function tagged(value) {
  if (!isContainer(value) || Array.isArray(value)) return undefined;
  const [tag, other] = Object.keys(value);
  if (other !== undefined || !isTag(tag ?? "")) return undefined;
  return { tag, type: tag.slice(TAG.length).replace(/^codec:|:\d+$/, ""), content: value[tag] };
}

const isTag = (key) => key.startsWith(TAG) && !key.startsWith(KEY_TAG);

export const plainKey = (key) => (key.startsWith(KEY_TAG) ? key.slice(KEY_TAG.length) : key);

// A path for people to read, without the tags on its way.
export const plainPath = (path) =>
  path
    .split("/")
    .filter((token) => !isTag(token))
    .map(plainKey)
    .join("/");

// A path that ends at a tagged value's content stands for that value.
export function withoutLastTag(path) {
  const end = path.lastIndexOf("/");
  return isTag(path.slice(end + 1)) ? withoutLastTag(path.slice(0, end)) : path;
}

export const isNumber = (value) =>
  typeof value === "number" || value instanceof Exact || ["decimal", "int"].includes(tagged(value)?.type);

// A value for people to read: on one line, or with an `indent` on one for each member.
export function spelled(value, indent) {
  if (value instanceof Exact) return value.source;
  if (!isContainer(value)) return JSON.stringify(value);
  const special = tagged(value);
  if (special) return spelledContent(special, indent);
  const deeper = typeof indent === "string" ? `${indent}  ` : undefined;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const name = (key) => (key.startsWith(KEY_TAG) ? plainKey(key) : JSON.stringify(key));
  const members = Array.isArray(value)
    ? value.map((item) => spelled(item, deeper))
    : Object.entries(value).map(([key, item]) => `${name(key)}: ${spelled(item, deeper)}`);
  if (!deeper || !members.length) return open + members.join(", ") + close;
  return `${open}\n${deeper}${members.join(`,\n${deeper}`)}\n${indent}${close}`;
}

function spelledContent({ tag, type, content }, indent) {
  if (type === "masked") return "(masked)";
  if (typeof content !== "string" || tag.startsWith(`${TAG}codec:`)) return spelled(content, indent);
  if (type === "str") return `"${content}"`;
  if (type !== "timedelta") return content;
  const [days, seconds, microseconds] = content.split(" ").map(Number);
  if (!(seconds >= 0 && seconds < 86400)) return content;
  const clock = new Date(seconds * 1000).toISOString().slice(11, 19);
  return `${days ? `${days} d, ` : ""}${clock}${microseconds ? `.${String(microseconds).padStart(6, "0")}` : ""}`;
}

// The value of some JSON text. Other text is its own value, and null or undefined gives undefined.
export function parsed(text) {
  if (text === null || text === undefined) return undefined;
  try {
    return parseExactly(text);
  } catch {
    return text;
  }
}

export const isWithin = (path, outer) => path === outer || path.startsWith(`${outer}/`);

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
