import { cutMiddle } from "./format.js";

// A Map from each name to a short label. Names that would look alike once they are cut stay whole.
export function distinctLabels(names, length) {
  const alike = Map.groupBy(new Set(names), (name) => cutMiddle(name, length));
  const labelOf = (name) => (alike.get(cutMiddle(name, length)).length > 1 ? name : cutMiddle(name, length));
  return new Map(names.map((name) => [name, labelOf(name)]));
}
