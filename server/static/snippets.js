// A request as curl or Python. It reads the photograph from its file, and the key from the shell.

import { BASE } from "./api.js";

const json = JSON.stringify;
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function body({ photo, question, fields }, url = photo.url) {
  const content = [
    { type: "image_url", image_url: { url } },
    { type: "text", text: question },
  ];
  return { messages: [{ role: "user", content }], ...fields };
}

export function curl(request, hasKey) {
  // The URL comes before any of the user's text, so the first match is its own.
  const text = json(body(request, "data:image/*;base64,"));
  const cut = text.indexOf("base64,") + "base64,".length;
  return [
    `{ printf %s ${quoted(text.slice(0, cut))}`,
    `  base64 < ${quoted(request.photo.name)} | tr -d '\\n'`,
    `  printf %s ${quoted(text.slice(cut))}`,
    `} | curl -s ${quoted(`${BASE}/chat/completions`)} -H 'Content-Type: application/json' \\`,
    `  ${hasKey ? '-H "Authorization: Bearer $VLLM_API_KEY" ' : ""}--data-binary @-`,
  ].join("\n");
}

export function python({ photo, question, fields }, hasKey) {
  const { model, max_tokens, temperature, pti, sadt } = fields;
  const extra = [`"pti": ${pti ? json(pti) : "False"}`, sadt && `"sadt": ${json(sadt)}`];
  return `import base64
${hasKey ? "import os\n" : ""}from pathlib import Path

from openai import OpenAI

url = "data:image/*;base64," + base64.b64encode(Path(${json(photo.name)}).read_bytes()).decode()
content = [
    {"type": "image_url", "image_url": {"url": url}},
    {"type": "text", "text": ${json(question)}},
]
client = OpenAI(base_url=${json(BASE)}, api_key=${hasKey ? 'os.environ["VLLM_API_KEY"]' : '"none"'})
response = client.chat.completions.create(
    model=${json(model)},
    messages=[{"role": "user", "content": content}],
    max_tokens=${max_tokens},
    temperature=${temperature},
    extra_body={${extra.filter(Boolean).join(", ")}},
)
print(response.model_dump_json(indent=2))
`;
}
