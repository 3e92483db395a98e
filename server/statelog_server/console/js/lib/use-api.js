import { request } from "./api.js";
import { useEffect, useRef, useState } from "./preact.js";

const RETRY_SECONDS_MAX = 5;
// A view that follows something rests this many times as long as its last request took.
const FOLLOWING_REST = 4;
const FOLLOWING_CHECK_MS = 500;

// Loads a route, and again when its parameters change. Without a path, nothing is loaded.
//
// The options are those of request(), and:
//   every     seconds between refreshes, which rest while the tab is hidden
//   settleMs  how long new parameters must stay before they are sent, for typing and scrubbing
//   retry     false, if a request that found no server must not be sent again by itself
//   watch     a value whose change causes a refresh, though the parameters are the same
//   follow    the same for a costly route and a value that keeps changing, such as an agent's version.
//             A request is never cut short for it, and the server gets a rest before the next.
//
// It returns:
//   data      the last answer, which stays until the next has come
//   stale     true while `data` is the answer to earlier parameters
//   error     why the last request failed. If there is `data` too, that is old.
//   loadedAt  when `data` came, in milliseconds
//   reload()  asks again now
export function useApi(
  path,
  params = {},
  { every, settleMs = 0, retry = true, watch, follow, ...options } = {},
) {
  const followed = useRef();
  followed.current = follow;
  const key = JSON.stringify([path || null, params, options.body]);
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);

  useEffect(() => {
    if (!path) return setState({ key });
    const stop = new AbortController();
    const { signal } = stop;
    let failures = 0;
    let timer = setTimeout(load, state.key ? settleMs : 0);

    async function load() {
      let seconds = every;
      const [began, seen] = [Date.now(), followed.current];
      try {
        const data = await request(path, { ...options, params, signal });
        if (signal.aborted) return;
        failures = 0;
        setState({ key, data, loadedAt: Date.now() });
      } catch (error) {
        if (signal.aborted) return;
        failures = retry && error.passing ? failures + 1 : 0;
        if (failures) seconds = Math.min(failures, RETRY_SECONDS_MAX);
        // What the server now refuses, such as an erased agent, must not stay on screen.
        setState((last) => (last.key === key && error.passing ? { ...last, error } : { key, error }));
      }
      if (followed.current !== undefined && !failures) {
        const due = Date.now() + (seconds ?? Infinity) * 1000;
        timer = setTimeout(awaitChange, FOLLOWING_REST * (Date.now() - began), seen, due);
      } else if (seconds) timer = setTimeout(loadWhenVisible, seconds * 1000);
    }

    function awaitChange(seen, due) {
      if (followed.current !== seen || Date.now() >= due) loadWhenVisible();
      else timer = setTimeout(awaitChange, FOLLOWING_CHECK_MS, seen, due);
    }

    function loadWhenVisible() {
      if (document.hidden) document.addEventListener("visibilitychange", load, { once: true, signal });
      else load();
    }

    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [key, every, round, watch]);

  const stale = state.key !== key;
  return {
    data: path ? state.data : undefined,
    error: stale ? undefined : state.error,
    loadedAt: state.loadedAt,
    stale,
    reload: () => setRound((last) => last + 1),
  };
}
