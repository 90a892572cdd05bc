const ROW = 22; // pixels, as in the style sheet
const TILE = 48;
const MOST_LINES = 1500;
const INK = [66, 116, 232];

/** Takes what `Attention.packed` gives. */
async function attentionView(kinds, layer = 0, head = 0) {
  const unpacked = await Promise.all(kinds.map(unpack));
  const [overview, detail] = ["overview", "detail"].map((className) => element("div", { className }));
  const names = kinds.map(({ name }) => name[0].toUpperCase() + name.slice(1));
  const choice = tabs(names, (number) => {
    const kind = unpacked[number];
    layer = Math.min(layer, kind.layers - 1);
    const grid = headGrid(kind, layer, head, (...chosen) => {
      [layer, head] = chosen;
      detail.replaceChildren(...headDetail(kind, layer, head));
    });
    const about = "A row for each layer and a column for each head. Choose one, or use the arrow keys.";
    overview.replaceChildren(element("h2", {}, "Every head"), element("p", { className: "soft" }, about), grid);
  });
  return element("div", { className: "attention" }, kinds.length > 1 && choice, overview, detail);
}

/** Adds `roots(layer, head)`: for each query and key, 255 times the weight's square root. */
async function unpack(kind) {
  const text = atob(kind.data);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const all = await new Response(stream).arrayBuffer();
  const size = kind.queries.length * kind.keys.length;
  return { ...kind, roots: (layer, head) => new Uint8Array(all, (layer * kind.heads + head) * size, size) };
}

function headGrid(kind, firstLayer, firstHead, choose) {
  const grid = element("div", { className: "heads", style: { "--heads": kind.heads } }, element("span"));
  const buttons = [];
  const press = (layer, head) => {
    const chosen = buttons[layer * kind.heads + head];
    for (const button of buttons) {
      button.ariaPressed = button === chosen;
      button.tabIndex = button === chosen ? 0 : -1;
    }
    choose(layer, head);
    return chosen;
  };
  for (let head = 0; head < kind.heads; head++) grid.append(element("span", {}, head + 1));
  for (let layer = 0; layer < kind.layers; layer++) {
    grid.append(element("span", {}, layer + 1));
    for (let head = 0; head < kind.heads; head++) {
      const title = `Layer ${layer + 1}, head ${head + 1}`;
      const onkeydown = (event) => {
        const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
        if (!move) return;
        event.preventDefault();
        press(within(layer + move[0], kind.layers), within(head + move[1], kind.heads)).focus();
      };
      const properties = { type: "button", title, ariaLabel: title, onkeydown, onclick: () => press(layer, head) };
      buttons.push(grid.appendChild(element("button", properties, thumbnail(kind, layer, head))));
    }
  }
  press(firstLayer, firstHead);
  return grid;
}

function within(number, count) {
  return Math.max(0, Math.min(count - 1, number));
}

/** A pixel shows the strongest weight that falls in it, since a mean would wash peaks out. */
function thumbnail(kind, layer, head) {
  const [rows, columns, roots] = [kind.queries.length, kind.keys.length, kind.roots(layer, head)];
  const [height, width] = [Math.min(rows, TILE), Math.min(columns, TILE)];
  const peaks = new Uint8Array(width * height);
  for (let row = 0; row < rows; row++) {
    const start = (((row * height) / rows) | 0) * width;
    for (let column = 0; column < columns; column++) {
      const pixel = start + (((column * width) / columns) | 0);
      peaks[pixel] = Math.max(peaks[pixel], roots[row * columns + column]);
    }
  }
  const [image, highest] = [new ImageData(width, height), Math.max(1, ...peaks)];
  peaks.forEach((peak, pixel) => {
    image.data.set(INK, 4 * pixel);
    image.data[4 * pixel + 3] = 255 * (peak / highest) ** 1.4;
  });
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** The two lists of tokens with lines between them, under the keys as running text. */
function headDetail(kind, layer, head) {
  const { queries, keys } = kind;
  const roots = kind.roots(layer, head);
  const weight = (query, key) => (roots[query * keys.length + key] / 255) ** 2;
  const words = keys.map((token) => element("span", {}, token.trimStart()));
  const gaps = keys.map((token, n) => n > 0 && token.match(/^\s*/)[0]);
  const status = element("p", { className: "soft", role: "status" });
  const height = ROW * Math.max(queries.length, keys.length);
  const scale = height > 2000 ? 1 : 2;
  const canvas = element("canvas", { width: 220 * scale, height: height * scale, style: { height: `${height}px` } });
  const pen = canvas.getContext("2d");
  const lists = [queries, keys].map((tokens, side) =>
    tokenList(tokens, side ? "Tokens attended to" : "Tokens that attend", (place) => show(side, place)));

  function drawLines(lines, peak) {
    pen.clearRect(0, 0, canvas.width, canvas.height);
    pen.strokeStyle = `rgb(${INK})`;
    for (const [query, key] of lines) {
      pen.globalAlpha = (weight(query, key) / peak) ** 0.8;
      pen.lineWidth = scale * (1 + 2 * weight(query, key));
      pen.beginPath();
      pen.moveTo(0, (query + 0.5) * ROW * scale);
      pen.lineTo(canvas.width, (key + 0.5) * ROW * scale);
      pen.stroke();
    }
  }

  /** `place` is that of the chosen token on this side, or null. */
  function show(side, place) {
    const others = side ? queries : keys;
    const lines = place === null ? strongest : others.map((_, other) => (side ? [other, place] : [place, other]));
    const shares = place === null ? [] : lines.map((line) => weight(...line));
    const peak = Math.max(1e-6, ...shares);
    const shade = (shaded) => (item, n) => item.style.setProperty("--weight", (shaded && shares[n] / peak) || 0);
    drawLines(lines, place === null ? 1 : Math.max(peak, 0.1));
    lists.forEach((list, own) => [...list.children].forEach((item, n) => {
      item.ariaSelected = own === side && n === place;
      shade(own !== side)(item, n);
    }));
    words.forEach(shade(!side));
    words.forEach((word, n) => word.classList.toggle("asking", n === place && (side === 1 || kind.name !== "cross")));
    const top = [...shares.keys()].sort((a, b) => shares[b] - shares[a]).slice(0, 3).filter((n) => shares[n] >= 0.005);
    const listed = top.map((n) => `${visible(others[n])} ${Math.round(100 * shares[n])}%`).join(", ") || "none";
    status.textContent = place === null
      ? "Point at a token, or tab to the list and use the arrow keys."
      : `${visible((side ? keys : queries)[place])} ${side ? "is attended to by" : "attends to"}: ${listed}`;
  }

  const least = Math.max(20, roots.slice().sort().at(-MOST_LINES) ?? 0);
  const strongest = [];
  roots.forEach((root, n) => root >= least && strongest.push([(n / keys.length) | 0, n % keys.length]));
  strongest.length = Math.min(strongest.length, 2 * MOST_LINES);
  show(0, null);
  const title = element("h2", {}, `Layer ${layer + 1}, head ${head + 1}`);
  const flow = element("div", { className: "flow text", dir: "auto" }, words.flatMap((word, n) => [gaps[n], word]));
  return [
    element("div", { className: "reading" }, title, status, flow),
    element("div", { className: "lines" }, lists[0], canvas, lists[1]),
  ];
}

function tokenList(tokens, ariaLabel, choose) {
  let current = 0;
  const items = tokens.map((token, place) =>
    element("li", { role: "option", onpointerenter: () => choose((current = place)) }, visible(token)));
  const onkeydown = (event) => {
    const move = { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    choose((current = within(current + move, tokens.length)));
    items[current].scrollIntoView({ block: "center" });
  };
  const onpointerleave = (event) => event.pointerType === "mouse" && choose(null);
  const handlers = { onkeydown, onpointerleave, onfocus: () => choose(current), onblur: () => choose(null) };
  return element("ol", { role: "listbox", ariaLabel, tabIndex: 0, ...handlers }, items);
}
