// The token that all tabs of this console share. Two servers behind one host keep theirs apart.

const KEY = `statelog-token:${location.pathname}`;

export const token = () => localStorage.getItem(KEY);

// Null signs out. The page loads anew, so nothing that the last token could see stays on screen.
export function keepToken(secret) {
  if (secret === null) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, secret);
  location.reload();
}

addEventListener("storage", (event) => {
  if (event.key === KEY) location.reload();
});
