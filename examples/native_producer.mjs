// A native statelog producer, following docs/reference/format.md. Run: node native_producer.mjs [URL]
import { createHash, randomUUID } from "node:crypto";

const HEADER = Buffer.from("c301c65eae779b1c5328", "hex");
const KINDS = ["init", "mutate"];
const OPS = ["add", "remove", "replace", "append", "trim"];
const ZEROS = Buffer.alloc(32);

const sha256 = (bytes) => createHash("sha256").update(bytes).digest();

// Avro's binary encoding, as far as this schema needs it.
function long(number) {
  const bytes = [];
  let rest = (BigInt(number) << 1n) ^ (BigInt(number) >> 63n);
  for (; rest > 0x7fn; rest >>= 7n) bytes.push(Number(rest & 0x7fn) | 0x80);
  return Buffer.from([...bytes, Number(rest)]);
}
const string = (text) => [long(Buffer.byteLength(text)), Buffer.from(text)];
const array = (items) => (items.length ? [long(items.length), items, long(0)] : long(0));
const EMPTY = long(0); // An empty map or array, false, and the null of a union.

class Agent {
  constructor(id, type) {
    Object.assign(this, { id, type, writer: randomUUID(), version: -1, hash: ZEROS, time: 0 });
  }

  // `state` is canonical JSON text, and makes the record an anchor. Each op is [op, path, old, new].
  record({ intent = "", ops = [], state }) {
    const version = ++this.version;
    const kind = version ? "mutate" : "init";
    const previous = this.hash;
    this.time = Math.max(this.time, Date.now() * 1000);
    const stateHash = state && sha256(state);

    const parts = [
      ...["statelog/1", `0 0 0 0 0 ${ops.length} ${state ? 1 : 0} 0 0`],
      ...[this.id, this.type, version, this.writer, this.time, 0, 0, kind, intent, "", ""],
      ...ops.flat(),
      ...(state ? [state, stateHash.toString("hex"), 0, -1, ZEROS.toString("hex"), "init", "{}"] : []),
      previous.toString("hex"),
    ];
    const joined = parts.flatMap((part) => [Buffer.from([0xff]), Buffer.from(String(part))]).slice(1);
    this.hash = sha256(Buffer.concat(joined));

    const anchor = state
      ? [long(1), string(state), stateHash, long(0), long(-1), ZEROS, string("init"), string("{}"), EMPTY, EMPTY]
      : EMPTY;
    const fields = [
      [long(1), string(this.id), string(this.type), long(version), string(this.writer), long(this.time)],
      [EMPTY, EMPTY, long(KINDS.indexOf(kind)), string(intent)], // imported, time_unknown, kind, intent
      [EMPTY, string(""), string(""), EMPTY, EMPTY, EMPTY, EMPTY], // cause, trace, span, tags, ext, clock, parents
      array(ops.map(([op, ...texts]) => [long(OPS.indexOf(op)), texts.map(string)])),
      [anchor, previous, this.hash],
    ];
    return Buffer.concat([HEADER, ...fields.flat(Infinity)]);
  }
}

const agent = new Agent("native-1", "loan");
const records = [
  agent.record({ state: '{"risk":0.1}' }),
  agent.record({ intent: "scored", ops: [["replace", "/risk", "0.1", "0.9"], ["add", "/note", "", '"très haut"']] }),
];
const body = Buffer.concat(
  records.flatMap((record) => {
    const length = Buffer.alloc(4);
    length.writeUInt32BE(record.length);
    return [length, record];
  }),
);
const response = await fetch(`${process.argv[2] ?? "http://127.0.0.1:8470"}/v1/records`, { method: "POST", body });
console.log(response.status, await response.text());
process.exitCode = response.ok ? 0 : 1;
