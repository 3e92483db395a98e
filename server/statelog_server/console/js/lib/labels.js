import { distinctly } from "./format.js";

// A Map from each name to a short label that tells it from the others.
export const distinctLabels = (names, length) =>
  new Map(distinctly(names, length).map((label, at) => [names[at], label]));
