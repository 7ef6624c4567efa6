// Calls to the gateway. The key lives in this module's memory and is stored nowhere.

const BASE = location.origin + location.pathname; // `fetch` refuses the password that the page's own URL may hold.
let key = "";

export function useKey(given) {
  key = given.trim();
}

async function send(path, { headers = {}, ...options } = {}) {
  if (key) headers = { ...headers, Authorization: `Bearer ${key}` };
  const response = await fetch(new URL(path, BASE), { headers, ...options }).catch(() => {
    throw new Error("The gateway does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401 && !key) throw new Error("Enter your API key at the top of the page.");
  const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function call(path, options) {
  return (await send(path, options)).json();
}

/** Yields the events of a streamed completion. */
export async function* stream(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await send(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
