// The photograph, the form and the server's settings. Text goes in by textContent only.

import { get } from "./api.js";
import { light } from "./evidence.js";
import { Pane } from "./pane.js";

const $ = (id) => document.getElementById(id);
const sliders = [...$("strengths").querySelectorAll("input")];
const key = () => $("key").value.trim();
const say = (message) => ($("error").textContent = message);
const showStop = () => ($("stop").disabled = !panes.some((pane) => pane.running));
const panes = ["Plain", "Steered"].map((title) => new Pane(title, key, showStop));
let photo, server;

async function connect() {
  try {
    const [models, vectors] = await Promise.all([get("/models", key()), get("/pti/vectors", key())]);
    server = { model: models.data[0].id, files: vectors.data, limit: vectors.max_strength };
    server.method = vectors.has_detector ? "calibrated" : "ask";
    $("model").textContent = server.model;
    $("vectors").replaceChildren(...server.files.map(({ name }) => new Option(name, name)));
    resetSliders();
    say("");
  } catch (error) {
    if (error.status === 401) $("login").hidden = false;
    say(error.message);
  }
}

function resetSliders() {
  const { recommended } = server.files[$("vectors").selectedIndex];
  const largest = Math.max(0, ...Object.values(recommended ?? {}).map(Math.abs));
  const reach = Math.min(server.limit, largest > 0 ? 3 * largest : 1);
  for (const slider of sliders) {
    Object.assign(slider, { min: -reach, max: reach, step: "any" });
    slider.value = recommended?.[slider.name] ?? 0;
    slider.oninput = () => (slider.nextElementSibling.value = strength(slider));
    slider.oninput();
  }
}

const strength = (slider) => Number(slider.valueAsNumber.toFixed(3));

function take(file) {
  if (!file) return;
  const reader = new FileReader();
  reader.onerror = () => say(`${file.name} cannot be read.`);
  reader.onload = () => {
    photo = { name: file.name, url: reader.result };
    for (const pane of panes) pane.clear();
    $("snippet").hidden = true;
    light(null);
    if (server) say("");
    $("photo").src = photo.url;
  };
  reader.readAsDataURL(file);
}

async function ask() {
  if (!server) await connect();
  if (!server) return;
  if (!photo) return say("Choose a photograph first.");
  say("");
  light(null);
  const { model, method } = server;
  const steering = Object.fromEntries(sliders.map((slider) => [slider.name, strength(slider)]));
  const fields = { model, max_tokens: $("tokens").valueAsNumber, temperature: 0 };
  if ($("check").checked) fields.sadt = { mode: "detect", method };
  [false, { vectors: $("vectors").value, ...steering }].forEach((pti, index) => {
    panes[index].clear();
    panes[index].ask({ photo, question: $("question").value, method, fields: { ...fields, pti } });
  });
}

const instead = (action) => (event) => {
  event.preventDefault();
  action(event);
};
$("login").onsubmit = instead(connect);
$("ask").onsubmit = instead(ask);
$("stop").onclick = () => panes.forEach((pane) => pane.stop());
$("vectors").onchange = resetSliders;
$("file").onchange = () => take($("file").files[0]);
$("photo").onload = () => ($("stage").hidden = false);
$("photo").onerror = () => {
  $("stage").hidden = true;
  $("evidence").textContent = `This browser cannot show ${photo.name}, but you can ask about it.`;
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = instead((event) => take(event.dataTransfer.files[0]));
document.onpaste = (event) => take(event.clipboardData.files[0]);
connect();
