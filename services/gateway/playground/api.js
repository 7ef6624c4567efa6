// Calls to the gateway, always with the key that is in its field. The key is stored nowhere.

import { $ } from "./dom.js";

const BASE = location.origin + location.pathname; // `fetch` refuses the password that the page's own URL may hold.
let underKey = new AbortController();

export class ApiError extends Error {
  constructor(message, status = 0, param = null) {
    super(message);
    Object.assign(this, { status, param });
  }

  /** Whether the cause lies with the server or the key, and so may pass while the request stays the same. */
  get isOutage() {
    return this.status === 0 || this.status === 401 || this.status >= 502;
  }
}

export const typedKey = () => $("#key").value.trim();

/** Aborts when the key changes, so that nothing asked under one key is shown or sent under another. */
export const keySignal = () => underKey.signal;

export function abortForNewKey() {
  underKey.abort();
  underKey = new AbortController();
}

function withKey(headers) {
  const key = typedKey();
  if (/[^!-~]/.test(key)) throw new ApiError("A key has only ASCII letters, digits and punctuation.", 401);
  return key ? { ...headers, Authorization: `Bearer ${key}` } : headers;
}

const unreachable = () => new ApiError("The gateway does not answer.");

/** `body` is null for a proxy's error page, which is not JSON. */
function refusal(status, body) {
  if (status === 401 && !typedKey()) return new ApiError("Enter your API key at the top of the page.", 401);
  return new ApiError(body?.error?.message ?? `The server answered with status ${status}.`, status, body?.error?.param);
}

async function send(path, { headers = {}, signal = keySignal(), ...options } = {}) {
  const response = await fetch(new URL(path, BASE), { headers: withKey(headers), signal, ...options }).catch(() => {
    throw unreachable();
  });
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  return response;
}

export async function call(path, options) {
  return (await send(path, options)).json();
}

/** Sends a file with XMLHttpRequest, since `fetch` does not report how much of a body has gone. */
export function putFile(path, file, { headers, signal, onProgress }) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open("PUT", new URL(path, BASE));
    request.responseType = "json";
    for (const [name, value] of Object.entries(withKey(headers))) request.setRequestHeader(name, value);
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / (total || 1));
    request.upload.onload = () => onProgress(1);
    request.onloadend = () => {
      if (request.status === 200) resolve(request.response);
      else reject(request.status ? refusal(request.status, request.response) : unreachable());
    };
    signal.addEventListener("abort", () => request.abort());
    request.send(file);
  });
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
      // An error within a stream has no status of its own.
      if (event.error) throw refusal(event.error.type === "invalid_request_error" ? 400 : 503, event);
      yield event;
    }
  }
}
