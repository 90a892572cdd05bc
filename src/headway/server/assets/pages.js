// A page has texts to type, settings, and a `run` that is given their values and a `call`
// (see playground.js). It returns what to show.

const area = (name, label, value, rows = 3, required = true) =>
  element("label", {}, label, element("textarea", { name, value, rows, required, dir: "auto" }));
const number = (name, label, properties) =>
  element("label", {}, label, element("input", { name, type: "number", ...properties }));
const decoding = (tokens) => [
  number("most", "Most tokens", { value: tokens, min: 1, required: true }),
  number("temperature", "Temperature", { value: 0.7, min: 0, step: "any", required: true }),
];

const TOWER =
  "The Eiffel Tower is a wrought-iron tower on the Champ de Mars in Paris. Gustave Eiffel's company " +
  "built it from 1887 to 1889, as the entrance to a world's fair. Many artists disliked the design at " +
  "first, and it was meant to stand for only twenty years, but it proved too useful as a radio mast. " +
  "At 330 metres, it is still the tallest structure in the city.";

/** Streams into `place`, and returns a line about the speed. */
async function streamInto(place, call, route, body, values) {
  const started = performance.now();
  const settings = { max_tokens: +values.most, temperature: +values.temperature };
  let reason, tokens;
  for await (const event of call.events(route, { ...body, ...settings, stream_options: { include_usage: true } })) {
    const [choice] = event.choices;
    place.append(choice?.text ?? choice?.delta.content ?? "");
    place.parentElement?.scrollTo(0, place.parentElement.scrollHeight);
    reason ??= choice?.finish_reason;
    tokens ??= event.usage?.completion_tokens;
  }
  const rate = Math.round((1000 * tokens) / (performance.now() - started));
  return note(`${tokens} tokens, ${rate} a second${reason === "length" ? ", cut off at the limit" : ""}.`);
}

const PAGES = {
  classify: (model) => ({
    texts: [
      area("text", "Text", "The plot is thin, but the acting is wonderful and I loved every minute."),
      model.pairs && area("pair", "Second text", "I liked the film."),
    ],
    settings: [
      element("label", { className: "check" }, "Show which words mattered",
        element("input", { name: "explain", type: "checkbox" })),
    ],
    async run({ explain, ...texts }, call) {
      const inputs = model.pairs ? texts : texts.text;
      return classification(await call.json("classify", { inputs, explain: !!explain }), texts);
    },
  }),

  chat() {
    const messages = [];
    return {
      texts: [area("text", "Message", "", 2)],
      settings: [...decoding(256), element("button", { type: "reset" }, "New chat")],
      action: "Send",
      className: "conversation",
      reset: () => (messages.length = 0),
      async run(values, call) {
        const turn = ({ role, content }) => element("div", { className: `turn text ${role}`, dir: "auto" }, content);
        const asked = [...messages, { role: "user", content: values.text }];
        const turns = [...asked, { role: "assistant" }].map(turn);
        call.show(turns);
        call.form.elements.text.value = "";
        try {
          return [...turns, await streamInto(turns.at(-1), call, "v1/chat/completions", { messages: asked }, values)];
        } finally {
          const content = turns.at(-1).textContent;
          if (content && turns.at(-1).isConnected) messages.push(asked.at(-1), { role: "assistant", content });
          else call.form.elements.text.value ||= content ? "" : values.text;
        }
      },
    };
  },

  generate: () => ({
    texts: [area("text", "Prompt", "Once upon a time", 3, false)],
    settings: decoding(80),
    async run(values, call) {
      const text = prose(element("span", { className: "given" }, values.text));
      call.show([text]);
      return [text, await streamInto(text, call, "v1/completions", { prompt: values.text }, values)];
    },
  }),

  "next word": () => ({
    texts: [area("text", "Text so far", "The cat sat on the", 3, false)],
    action: "Show the odds",
    async run({ text }, call) {
      const { next_tokens } = await call.json("generate", { inputs: text, next_tokens: 10 });
      const choose = (token) => () => {
        call.form.elements.text.value = text + token;
        call.form.querySelector(".go").focus({ preventScroll: true });
        call.form.requestSubmit();
      };
      const button = (token) => element("button", { type: "button", onclick: choose(token) }, visible(token));
      return [
        bars(next_tokens.map(({ token, probability }, rank) => [button(token), probability, !rank])),
        note("Choose a token to add it to the text."),
      ];
    },
  }),

  translate: ({ languages }) => ({
    texts: [area("text", "Text", "A dog runs on the beach.", 5)],
    settings: [
      element("label", {}, "Languages", element("select", { name: "way" },
        languages.map((pair, value) => element("option", { value }, pair.map((code) => code ?? "any").join(" to "))))),
    ],
    async run({ text, way }, call) {
      const [source_lang, target_lang] = languages[way];
      return written(await call.json("translate", { inputs: text, source_lang, target_lang }));
    },
  }),

  summarize: () => ({
    texts: [area("text", "Document", TOWER, 9)],
    run: async ({ text }, call) => written(await call.json("summarize", { inputs: text })),
  }),

  answer: () => ({
    texts: [area("context", "Context", TOWER, 6), area("text", "Question", "Why was the tower kept?", 1)],
    run: async ({ text, context }, call) => answer(context, await call.json("answer", { inputs: text, context, n_best: 3 })),
  }),

  tag: ({ labels }) => ({
    texts: [area("text", "Text", TOWER, 5)],
    run: async ({ text }, call) => entities(text, (await call.json("tag", { inputs: text })).entities, labels),
  }),

  embed: () => ({
    texts: [area("text", "Texts, one a line", "A dog runs on the beach.\nA puppy plays by the sea.\nRates rose in May.", 5)],
    async run({ text }, call) {
      const inputs = text.split("\n").filter((line) => line.trim());
      const results = await call.json("embed", { inputs: inputs.length ? inputs : text });
      return similarities(inputs, [results].flat().map((each) => each.embedding));
    },
  }),

  attention: (model) => ({
    texts: [
      area("text", "Text", "The animal did not cross the street because it was too tired.", 2),
      model.pairs && area("pair", "Second text", "It stayed where it was.", 2),
    ],
    action: "Draw",
    run: async ({ text, pair }, call) => [await attentionView(await call.json("attention", { inputs: text, pair }))],
  }),
};

function pagesOf(model) {
  const forms = (task) => (task === "generate" ? [...(model.chat ? ["chat"] : []), task, "next word"] : [task]);
  const names = [...model.tasks.flatMap(forms), "attention"];
  return names.sort((a, b) => (b === "translate") - (a === "translate"));
}
