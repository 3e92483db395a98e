// The URL holds all that a view shows, so that any view can be shared.

export function current() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return { page: path || "/", params: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

export function query(params) {
  const given = Object.entries(params).filter(([, value]) => value !== undefined && value !== null);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const link = (page, params = {}) => `#${page}${query(params)}`;
export const agentLink = (id, version, more) => link("/agent", { id, version, ...more });

// This view with some parameters changed. Null removes one.
export const changed = (params) => link(current().page, { ...current().params, ...params });

// For steps that are too small for the back button, such as typing or scrubbing.
export const amend = (params) => location.replace(changed(params));
