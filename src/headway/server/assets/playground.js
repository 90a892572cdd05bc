const byId = (id) => document.getElementById(id);
const capitalized = (name) => name[0].toUpperCase() + name.slice(1);

let key = ""; // kept only while this page is open
let running = new AbortController();

function report(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error?.message ?? "";
}

/** Ends any request, which frees its place on the server. */
function stop() {
  running.abort();
  running = new AbortController();
  report(null);
}

async function request(route, body) {
  const response = await fetch(route, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal: running.signal,
  });
  if (response.status === 401) byId("unlock").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each !== "data: [DONE]")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function buildPage(model, name) {
  const page = PAGES[name](model);
  const result = element("section", { className: "card result", ariaLabel: "Result", ariaLive: "polite" });
  const halt = element("button", { type: "button", hidden: true, onclick: stop }, "Stop");
  const go = element("button", { className: "go", title: "Ctrl+Enter" }, page.action ?? capitalized(name));
  const form = element("form", { className: "card" }, page.texts, element("div", { className: "row" }, page.settings ?? [], halt, go));
  const call = {
    form,
    json: async (route, body) => (await request(route, { model: model.id, ...body })).json(),
    async *events(route, body) {
      yield* events(await request(route, { model: model.id, stream: true, ...body }));
    },
    show(parts) {
      result.classList.add("live");
      result.replaceChildren(...parts);
    },
  };
  let runs = 0;
  form.onsubmit = async (event) => {
    event.preventDefault();
    stop();
    const own = ++runs;
    await new Promise(setTimeout); // an earlier run tidies up first
    [result.ariaBusy, halt.hidden] = [true, false];
    try {
      const parts = await page.run(Object.fromEntries(new FormData(form)), call);
      if (own !== runs) return;
      result.replaceChildren(...parts);
      result.scrollTop = result.scrollHeight;
    } catch (error) {
      if (error.name === "AbortError") return;
      if (!result.classList.contains("live")) result.replaceChildren();
      report(error);
    } finally {
      if (own === runs) [result.ariaBusy, halt.hidden] = [false, true];
    }
  };
  form.onreset = () => {
    stop();
    result.replaceChildren();
    page.reset?.();
  };
  form.onkeydown = (event) => {
    const sends = event.ctrlKey || event.metaKey || (event.target.rows < 3 && !event.shiftKey);
    if (event.key !== "Enter" || event.isComposing || !sends) return;
    event.preventDefault();
    form.requestSubmit();
  };
  return element("div", { className: page.className ?? "" }, form, result);
}

function showModel(model) {
  const [names, built] = [pagesOf(model), {}];
  byId("tasks").replaceChildren(tabs(names.map(capitalized), (number) => {
    stop();
    byId("page").replaceChildren((built[number] ??= buildPage(model, names[number])));
  }));
}

async function connect() {
  // Asked first, as a browser counts a refused request among the page's errors.
  const { needs_key } = await (await request("health")).json();
  byId("unlock").hidden = !needs_key || !!key;
  if (needs_key && !key) return byId("unlock").elements.key.focus();
  const { data: models } = await (await request("v1/models")).json();
  const choice = Object.assign(byId("model"), { hidden: false, onchange: () => showModel(models[choice.selectedIndex]) });
  choice.replaceChildren(...models.map(({ id }) => element("option", {}, id)));
  showModel(models[0]);
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = event.target.elements.key.value.trim();
  connect().catch(report);
};
connect().catch(report);
