// What outlasts a reload of this tab. The page works without it, as it must when storage is full or turned off.

const PREFIX = "draftmesh-playground-v1-";

export function load(name) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** Returns whether the value was stored. If it was not, no older value stays. */
export function store(name, value) {
  try {
    sessionStorage.removeItem(PREFIX + name);
    if (value !== null) sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
