// What outlasts a reload. It stays with this tab, and goes when the tab is closed.
const keyOf = (name) => `qsample ${location.pathname} ${name}`;

// A browser may refuse storage, or have no more. The page then works without it.
export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(keyOf(name)));
  } catch {
    return null;
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(keyOf(name), JSON.stringify(value));
  } catch {}
}
