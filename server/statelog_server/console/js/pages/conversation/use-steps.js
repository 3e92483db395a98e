// A stretch of an agent's conversation, which grows at either end, a page at a time.

import { request } from "../../lib/api.js";
import { useEffect, useState } from "../../lib/preact.js";

const PAGE_VERSIONS = 60;
const SIZES = { text_max: 20_000, image_bytes_max: 400_000 };
// Past this, the steps at the far end are dropped.
const STEPS_MAX = 400;
const RETRY_MS = 3000;

// `version` is the one that must be among the steps, or undefined for the latest.
// isAtEnd() says whether the reader is at the last step, so that the first ones may be dropped.
//
// It returns `steps` for the versions `first` to `last`, `loading`, `error`, and these:
//   hasEarlier, hasLater  whether there are further steps that only earlier() or later() will bring
export function useSteps(agent, version, isAtEnd) {
  const [held, setHeld] = useState();
  const [job, setJob] = useState({ kind: "open", version });
  const [error, setError] = useState();

  useEffect(() => {
    if (!job) return;
    const stop = new AbortController();
    const { signal } = stop;
    const ask = (params) =>
      request("v1/conversation", {
        params: { agent: agent.agent_id, limit: PAGE_VERSIONS, ...SIZES, ...params },
        signal,
      });
    let timer;
    async function work() {
      try {
        const grown = await JOBS[job.kind](ask, held, job.version);
        if (signal.aborted) return;
        setHeld(grown);
        setError();
        setJob();
      } catch (failure) {
        if (signal.aborted) return;
        setError(failure);
        if (failure.passing) timer = setTimeout(work, RETRY_MS);
        else setJob();
      }
    }
    work();
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [job]);

  useEffect(() => {
    const isHeld = version === undefined ? held?.isLive : held?.first <= version && version <= held.last;
    if (isHeld && job?.kind === "open") setJob();
    else if (!isHeld && !(job?.kind === "open" && job.version === version)) setJob({ kind: "open", version });
  }, [version]);

  const isBehind = held && held.last < agent.version;
  const follows = held?.isLive && (held.steps.size < STEPS_MAX || isAtEnd());
  useEffect(() => {
    if (isBehind && follows && !job && !error) setJob({ kind: "later" });
  }, [isBehind, follows, job, agent.version]);

  return {
    ...held,
    steps: held && inOrder(held).filter((step) => step.last_version >= held.first),
    loading: job?.kind,
    error,
    hasEarlier: held?.first > agent.first_version,
    hasLater: isBehind && (!follows || Boolean(error)),
    earlier: () => setJob({ kind: "earlier" }),
    later: () => setJob({ kind: "later" }),
    latest: () => setJob({ kind: "open" }),
  };
}

const JOBS = {
  async open(ask, _, version) {
    if (version === undefined) return joined(undefined, await ask({}));
    const half = PAGE_VERSIONS / 2;
    const before = joined(undefined, await ask({ last: version, limit: half }));
    return before.isLive
      ? before
      : joined(before, await ask({ first: version + 1, newest: false, limit: half }));
  },

  async earlier(ask, held) {
    const grown = joined(held, await ask({ last: held.first - 1 }));
    const cut = inOrder(grown)[STEPS_MAX];
    if (!cut) return grown;
    const last = cut.version - 1;
    // They count as read up to `last`, so that a later page may revise them again.
    const kept = inOrder(grown).slice(0, STEPS_MAX);
    return { ...grown, last, isLive: false, steps: byVersion(kept, last) };
  },

  async later(ask, held) {
    const grown = joined(held, await ask({ first: held.last + 1, newest: false }));
    const kept = inOrder(grown).slice(-STEPS_MAX);
    if (kept.length === grown.steps.size) return grown;
    return { ...grown, first: Math.max(grown.first, kept[0].version), steps: byVersion(kept, grown.last) };
  },
};

const inOrder = (held) => [...held.steps.values()].sort((one, other) => one.version - other.version);

const byVersion = (steps, last) =>
  new Map(steps.map((step) => [step.version, step.readTo > last ? { ...step, readTo: last } : step]));

// Of two forms of one step, that from the page which reads further is the later.
function joined(held, page) {
  const steps = new Map(held?.steps);
  for (const step of page.steps) {
    if (!(steps.get(step.version)?.readTo > page.last))
      steps.set(step.version, { ...step, readTo: page.last });
  }
  return {
    steps,
    first: Math.min(held?.first ?? page.first, page.first),
    last: Math.max(held?.last ?? page.last, page.last),
    // Once the end has been reached, new versions are fetched as they come.
    isLive: Boolean(held?.isLive) || page.last >= page.latest,
  };
}
