const note = (text) => element("p", { className: "soft" }, text);
const prose = (...parts) => element("p", { className: "prose text", dir: "auto" }, ...parts);

/** Colours a signed number, of which `largest` gets the full `strength`. */
const signed = (value, largest, strength) => ({
  "--colour": value < 0 ? "var(--orange)" : "var(--blue)",
  "--strength": `${(strength * Math.abs(value)) / (largest || 1)}%`,
});

/** A row is a name or an element, a share, and whether it is among the results. */
function bars(rows) {
  return element("div", { className: "bars" }, rows.flatMap(([name, share, chosen]) => [
    element("span", { className: "text", dir: "auto" }, name),
    element("div", { className: "track" },
      element("div", { className: chosen ? "" : "minor", style: { width: percent(Math.max(0, share)) } })),
    element("span", { className: "number" }, percent(share)),
  ]));
}

/** Spans count code points, as the server does, and not JavaScript's units. */
function marked(text, spans, dress = () => {}) {
  const characters = [...text];
  const between = (start, end) => characters.slice(start, end).join("");
  let reached = 0;
  const parts = spans.flatMap((span) => {
    const before = between(reached, span.start);
    const mark = element("mark", {}, between(span.start, (reached = span.end)));
    dress(mark, span);
    return [before, mark];
  });
  return prose(parts, between(reached));
}

function classification(result, texts) {
  const chosen = result.labels ?? [result.label];
  const scores = Object.entries(result.scores ?? {}).sort((a, b) => b[1] - a[1]);
  const shown = [
    result.scores
      ? bars(scores.slice(0, Math.max(8, chosen.length)).map(([label, share]) => [label, share, chosen.includes(label)]))
      : element("h2", {}, result.value.toPrecision(4)),
  ];
  if (!result.explanation) return shown;
  const largest = Math.max(...result.explanation.map(({ weight }) => Math.abs(weight)));
  for (const [part, text] of Object.entries(texts)) {
    shown.push(marked(text, result.explanation.filter((each) => each.part === part), (mark, { weight }) => {
      mark.title = weight.toFixed(3);
      Object.entries(signed(weight, largest, 55)).forEach((pair) => mark.style.setProperty(...pair));
    }));
  }
  const aim = result.scores ? result.label : "a higher value";
  return [...shown, note(`Blue words speak for ${aim}, and orange ones against it.`)];
}

function entities(text, found, labels) {
  const kinds = [...new Set(labels.map((tag) => tag.replace(/^[A-Z]-/, "")))];
  const shown = marked(text, found, (mark, { label, score }) => {
    mark.dataset.label = label;
    mark.title = percent(score);
    mark.style.setProperty("--colour", `hsl(${80 + 137 * kinds.indexOf(label)} 75% 50%)`);
  });
  return [shown, note(`Entities found: ${found.length}.`)];
}

function answer(context, result) {
  if (result.answer === null) return [bars([["The text holds no answer", result.score, true]])];
  const passage = element("div", { className: "passage", tabIndex: 0 }, marked(context, [result]));
  requestAnimationFrame(() => (passage.scrollTop = passage.querySelector("mark").offsetTop - 100));
  return [passage, bars(result.n_best.map((each, rank) => [each.answer, each.score, !rank]))];
}

function written({ text, tokens, finish_reason }) {
  return [prose(text), note(`${tokens} tokens${finish_reason === "length" ? ", cut off at the limit" : ""}.`)];
}

function similarities(texts, vectors) {
  const dot = (a, b) => a.reduce((sum, value, n) => sum + value * b[n], 0);
  const [first] = vectors;
  const cosines = vectors.map((each) => dot(first, each) / Math.sqrt(dot(first, first) * dot(each, each)));
  const largest = Math.max(...first.map(Math.abs));
  const strip = first.map((value) => element("i", { style: signed(value, largest, 100) }));
  return [
    note(`The first line's ${first.length} numbers, and how near each other line is to it, by cosine.`),
    element("div", { className: "vector" }, strip),
    bars(texts.slice(1).map((text, n) => [text, cosines[n + 1], true])),
  ];
}
