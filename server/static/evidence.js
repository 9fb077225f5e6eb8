// Shades an answer's objects, and lights the patches of the one that is pointed at.

const patches = document.getElementById("patches");
const caption = document.getElementById("evidence");
const percent = (share) => `${Math.round(100 * share)}%`;

export function light(found) {
  const evidence = found?.evidence ?? [];
  patches.replaceChildren(...evidence.map(patch));
  const readings = evidence.map(
    ({ lens }, index) => `Patch ${index + 1} reads as ${lens.map((word) => `“${word}”`).join(", ")}`,
  );
  const doubt = found?.score == null ? "no score" : `${percent(found.score)} doubt`;
  caption.textContent = found ? [`${found.text}: ${doubt}`, ...readings].join("\n") : "";
}

function patch({ box: [left, top, right, bottom] }, index) {
  const box = document.createElement("div");
  box.style.inset = [top, 1 - right, 1 - bottom, left].map((side) => `${100 * side}%`).join(" ");
  box.textContent = index + 1;
  return box;
}

// Strings and <mark> elements, for replaceChildren. Offsets are in code points.
export function shaded(text, objects) {
  const characters = [...text];
  const parts = [];
  let done = 0;
  for (const found of objects) {
    if (found.start < done) continue;
    const mark = document.createElement("mark");
    mark.textContent = characters.slice(found.start, found.end).join("");
    mark.tabIndex = 0;
    mark.classList.toggle("flagged", found.hallucinated);
    mark.style.setProperty("--score", found.score ?? 0);
    mark.setAttribute("aria-describedby", caption.id);
    mark.onpointerenter = mark.onfocus = () => light(found);
    parts.push(characters.slice(done, found.start).join(""), mark);
    done = found.end;
  }
  return [...parts, characters.slice(done).join("")];
}
