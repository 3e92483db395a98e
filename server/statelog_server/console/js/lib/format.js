// Numbers, times and names as text.

// Small numbers keep three significant digits, so that 0.0003 is not shown as 0.
export function number(value) {
  const digits = Math.abs(value) < 1 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 2 };
  return value.toLocaleString("en", digits);
}

export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

export const cut = (text, length = 200) => (text.length > length ? `${text.slice(0, length)}…` : text);

// For ids and paths, which mostly differ at their ends.
export function cutMiddle(text, length = 60) {
  const start = Math.floor(length / 3);
  return text.length > length ? `${text.slice(0, start)}…${text.slice(start - length)}` : text;
}

// Short forms of some ids, in the same order. Ids that cutMiddle() would make alike keep the part that differs.
export function distinctly(ids, length) {
  const short = ids.map((id) => cutMiddle(id, length));
  return ids.map((id, at) => {
    const alike = ids.filter((other, place) => other !== id && short[place] === short[at]);
    if (!alike.length) return short[at];
    const shared = Math.max(
      ...alike.map((other) => id.split("").findIndex((unit, place) => unit !== other[place])),
    );
    const start = Math.max(0, shared - Math.floor(length / 3));
    return `${start ? "…" : ""}${cut(id.slice(start), length)}`;
  });
}

export const moment = (time) => `${time.slice(0, 23).replace("T", " ").replace("Z", "")} UTC`;

export const isUnknownTime = (time) => time.startsWith("1970-01-01T00:00:00");

const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
];

export function age(seconds) {
  const [size, unit] = UNITS.find(([least]) => seconds >= least) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}

export const causeName = (cause) =>
  [cause.kind, cause.name, cause.id && `(${cause.id})`].filter(Boolean).join(" ");

export const classes = (...names) => names.filter(Boolean).join(" ");
