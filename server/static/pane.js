// One answer: its stream, its check, its repair and its snippets.

import { chat } from "./api.js";
import { light, shaded } from "./evidence.js";
import * as snippets from "./snippets.js";

const names = (objects) => [...new Set(objects.map((found) => found.name))].join(", ");

function summary({ checked, reason, objects, original }) {
  const flagged = names(objects.filter((found) => found.hallucinated));
  const removed = names(original?.objects.filter((found) => found.fate === "removed") ?? []);
  const sentences = [
    removed && `Removed: ${removed}.`,
    flagged ? `Doubtful: ${flagged}.` : checked && "No object is flagged.",
    !checked && `Not fully checked: ${reason}.`,
    objects.length && "Point at a word to see where the model looked.",
  ];
  return sentences.filter(Boolean).join(" ");
}

export class Pane {
  // `onChange` hears when it starts and stops work.
  constructor(title, getKey, onChange) {
    const article = document.getElementById("pane").content.firstElementChild.cloneNode(true);
    document.getElementById("answers").append(article);
    const find = (selector) => article.querySelector(selector);
    article.ariaLabel = find("h2").textContent = title;
    Object.assign(this, { getKey, onChange, buttons: article.querySelectorAll("button") });
    for (const part of ["answer", "status", "error"]) this[part] = find(`.${part}`);
    find("[name=repair]").onclick = () => this.repair();
    for (const kind of ["curl", "python"]) find(`[name=${kind}]`).onclick = () => this.copy(kind);
  }

  stop() {
    if (!this.running) return;
    this.running.abort();
    this.settle("Stopped.");
  }

  clear() {
    this.stop();
    this.request = null;
    this.answer.textContent = this.error.textContent = "";
    this.settle("");
  }

  settle(status, running = null) {
    this.running = running;
    this.status.textContent = status;
    this.answer.ariaBusy = Boolean(running);
    for (const button of this.buttons) button.disabled = Boolean(running) || !this.request;
    this.onChange();
  }

  repair() {
    const { fields, method } = this.request;
    this.ask({ ...this.request, fields: { ...fields, sadt: { mode: "mitigate", method } } });
  }

  // The last answer stays until the new one's first words, so a failed repair loses nothing.
  async ask(request) {
    this.stop();
    this.request = request;
    this.error.textContent = "";
    const repairs = request.fields.sadt?.mode === "mitigate";
    this.settle(repairs ? "Repairing…" : "Writing…", new AbortController());
    const { signal } = this.running;
    let [text, report] = ["", null];
    try {
      for await (const { choices } of chat(snippets.body(request), this.getKey(), signal)) {
        if (signal.aborted) return;
        text += choices[0]?.delta.content ?? "";
        report = choices[0]?.delta.sadt ?? report;
        if (text) this.answer.replaceChildren(...shaded(text, report?.objects ?? []));
      }
      if (repairs) light(null);
      this.settle(report ? summary(report) : "Done.");
    } catch (error) {
      if (signal.aborted) return;
      this.error.textContent = error.message;
      this.settle("");
    }
  }

  async copy(kind) {
    const shown = document.getElementById("snippet");
    shown.textContent = snippets[kind](this.request, Boolean(this.getKey()));
    shown.hidden = false;
    try {
      await navigator.clipboard.writeText(shown.textContent);
      this.status.textContent = `Copied. Run it beside ${this.request.photo.name}.`;
    } catch {
      // A browser has a clipboard only over HTTPS and on localhost.
      getSelection().selectAllChildren(shown);
      this.status.textContent = "The request is selected below, for you to copy.";
    }
  }
}
