// Calls to the gateway, always with the key that is in its field. The key is stored nowhere.

const BASE = location.origin + location.pathname; // `fetch` refuses the password that the page's own URL may hold.
export const UNREACHABLE = "The gateway does not answer.";
let underKey = new AbortController();

export class ApiError extends Error {
  constructor(message, status = 0, param = null) {
    super(message);
    Object.assign(this, { status, param });
  }
}

/** Aborts when the key changes, so that nothing asked under one key is shown or sent under another. */
export const keySignal = () => underKey.signal;

export function abortForNewKey() {
  underKey.abort();
  underKey = new AbortController();
}

async function send(path, { headers = {}, signal = keySignal(), ...options } = {}) {
  const key = document.querySelector("#key").value.trim();
  if (/[^!-~]/.test(key)) throw new ApiError("A key has only ASCII letters, digits and punctuation.", 401);
  if (key) headers = { ...headers, Authorization: `Bearer ${key}` };
  const response = await fetch(new URL(path, BASE), { headers, signal, ...options }).catch(() => {
    if (!signal.aborted) document.dispatchEvent(new Event("unreachable"));
    throw new ApiError(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401 && !key) throw new ApiError("Enter your API key at the top of the page.", 401);
  const error = (await response.json().catch(() => null))?.error; // A proxy's error page is not JSON.
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, response.status, error?.param);
}

export async function call(path, options) {
  return (await send(path, options)).json();
}

/** Yields the events of a streamed completion. `body` is JSON text. */
export async function* stream(path, body, signal) {
  const response = await send(path, { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message, response.status, event.error.param);
      yield event;
    }
  }
}
