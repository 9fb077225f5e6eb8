// The server's routes. Every failure becomes an Error whose message a person can read.

// From this file's address, so that it works below a proxy's path too.
export const BASE = new URL("../v1", import.meta.url).href;

async function send(path, key, options) {
  if (/[^\x20-\x7e]/.test(key)) throw new Error("An API key has only ASCII characters.");
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await fetch(BASE + path, { headers, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const known = {
    401: key ? "The server does not take that API key." : "This server needs an API key.",
    413: "The photograph is larger than this server takes.",
  };
  const { status } = response;
  const message = known[status] ?? body?.error?.message ?? `The server answered HTTP ${status}.`;
  throw Object.assign(new Error(message), { status });
}

export async function get(path, key) {
  return (await send(path, key)).json();
}

// Yields the chunks of a streamed chat.
export async function* chat(body, key, signal) {
  const options = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
  const response = await send("/chat/completions", key, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("The connection ended before the answer did.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
