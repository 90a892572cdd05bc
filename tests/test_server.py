"""The HTTP API, over real sockets."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from checkpoints import write_checkpoint
from conftest import command
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import metric, paused, serving, wait_for

import headway
from headway import OptionError
from headway.decoding.loop import Decoder
from headway.options import USE
from headway.tasks.classify.predict import Classifier
from headway.tasks.results import fields_of

TEXTS = ["The name of a class", "an object is good", "Élan 你好 <s> awful"]
CHAT = [{"role": "system", "content": "Be good."}, {"role": "user", "content": "The name"}]
ENDLESS = {"inputs": "The", "min_new_tokens": 100_000, "model": "talker"}
JSON = {"Content-Type": "application/json"}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions


@pytest.fixture(scope="module")
def server(zoo):
    with serving(zoo.values(), max_output_tokens=100_000) as client:
        yield client


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.base_url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def local(zoo):
    return {
        name: headway.load(folder, precision="fp32", quiet=True) for name, folder in zoo.items()
    }


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda x: pytest.approx(float(x), abs=1e-4))


def post_raw(server, path, body):
    """A connection whose reply has not been read."""
    connection = socket.create_connection((server.base_url.host, server.base_url.port))
    body = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize(
    "task, name, options",
    [
        ("classify", "sorter", {}),
        ("classify", "sorter", {"explain": True}),
        ("generate", "talker", {"max_new_tokens": 9, "temperature": 1, "seed": 3, "stop": "zz"}),
        ("generate", "talker", {"max_new_tokens": 5, "chat": True, "n_best": 2}),
        ("generate", "talker", {"next_tokens": 3}),
        ("translate", "rewriter", {"target_lang": "de"}),
        ("summarize", "rewriter", {"beams": 3}),
        ("answer", "finder", {"context": "The class has a good name.", "n_best": 2}),
        ("tag", "tagger", {}),
        ("embed", "sorter", {"prefix": "query: "}),
    ],
)
def test_a_route_gives_what_python_gives(server, local, task, name, options):
    expected = rounded(list(map(fields_of, getattr(local[name], task)(TEXTS, **options))))
    body = {"model": name, **options}
    assert server.post(f"/{task}", json=body | {"inputs": TEXTS}).json() == expected
    assert server.post(f"/{task}", json=body | {"inputs": TEXTS[1]}).json() == expected[1]
    assert server.post(f"/{task}", json=body | {"inputs": []}).json() == []


def test_inputs_with_parts_and_blank_ones(server, local):
    asked = {"question": "Which?", "context": "The class has a good name."}
    expected = rounded(fields_of(local["finder"].answer(asked)))
    assert server.post("/answer", json={"inputs": asked}).json() == expected
    found = server.post("/classify", json={"inputs": ["good", " "]}).json()
    assert "label" in found[0] and found[1] == {"error": "the text is blank"}
    assert server.post("/classify", json={"inputs": " "}).status_code == 422


def test_a_model_is_chosen_by_its_task_or_its_name(server):
    assert "talker, rewriter" in server.post("/generate", json={"inputs": "a"}).text
    refused = server.post("/classify", json={"inputs": "a", "model": "talker"})
    assert refused.status_code == 422 and "not been trained to classify" in refused.text
    assert "headway train classify DATA --base MODEL" in refused.text


def test_a_request_never_names_a_file_or_a_model_to_load(server, zoo):
    Path("secret.txt").write_text("The secret is good.")
    for name in str(zoo["sorter"]), "bert-base-uncased", "../sorter":
        assert server.post("/classify", json={"inputs": "a", "model": name}).status_code == 404
    for option in "context_file", "input", "output":
        reply = server.post("/answer", json={"inputs": "What?", option: "secret.txt"})
        assert reply.status_code == 422 and reply.json()["error"]["param"] == option
    reply = server.post("/answer", json={"inputs": "What?", "context": "secret.txt"})
    assert reply.json()["answer"] in "secret.txt"
    assert str(zoo["sorter"].parent) not in server.get("/v1/models").text


def test_the_openai_client_completes_streams_and_stops(client, local):
    for seed in range(20):  # some end early
        settings = {"temperature": 1, "seed": seed}
        expected = local["talker"].generate("The name", max_new_tokens=30, **settings)
        if expected.finish_reason == "length":
            break
    asked = {"model": "talker", "prompt": "The name", "max_tokens": 30, **settings}
    whole = client.completions.create(**asked)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected.text, "length")
    read = len(local["talker"].tokenize("The name").ids)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (read, read + 30)
    stop = expected.text[12:15]
    chunks = list(client.completions.create(**asked, stop=[stop], stream=True))
    assert "".join(x.choices[0].text for x in chunks) == expected.text.partition(stop)[0]
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    several = client.completions.create(model="talker", prompt=TEXTS, temperature=0)
    greedy = local["talker"].generate(TEXTS, temperature=0, max_new_tokens=16)
    assert [(x.index, x.text) for x in several.choices] == [
        (n, x.text) for n, x in enumerate(greedy)
    ]


def test_the_openai_client_chats(client, local):
    expected = local["talker"].generate(CHAT, max_new_tokens=12, temperature=0)
    asked = {"model": "talker", "temperature": 0, "max_completion_tokens": 12}
    whole = client.chat.completions.create(messages=CHAT, n=1, presence_penalty=0.0, **asked)
    assert whole.choices[0].message.content == expected.text
    with client.chat.completions.stream(
        messages=CHAT, stream_options={"include_usage": True}, **asked
    ) as stream:
        assert "".join(x.delta for x in stream if x.type == "content.delta") == expected.text
        assert stream.current_completion_snapshot.usage == whole.usage
    parts = {"role": "user", "content": [{"type": "text", "text": "More"}]}
    again = [*CHAT, whole.choices[0].message.model_dump(), parts]
    assert client.chat.completions.create(messages=again, **asked).usage.completion_tokens == 12


def test_the_openai_client_embeds_and_lists_models(client, local, zoo):
    expected = rounded([each.embedding for each in local["sorter"].embed(TEXTS)])
    for more in {}, {"encoding_format": "float"}:
        found = client.embeddings.create(model="sorter", input=TEXTS, **more)
        assert [each.embedding for each in found.data] == expected
    assert found.usage.prompt_tokens == len(local["sorter"].tokenize(TEXTS).ids)
    assert [each.id for each in client.models.list()] == list(zoo)
    assert client.models.retrieve("rewriter").tasks == ["generate", "translate", "summarize"]


@pytest.mark.parametrize(
    "option",
    [
        {"n": 2},
        {"frequency_penalty": 0.5},
        {"logprobs": True},
        {"logit_bias": {"1": 5}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"reasoning_effort": "low"},
    ],
)
def test_an_option_that_we_lack_is_refused(client, option):
    with pytest.raises(openai.BadRequestError, match="not supported") as raised:
        client.chat.completions.create(model="talker", messages=CHAT, **option)
    assert [raised.value.param, raised.value.type] == [*option, "invalid_request_error"]


def test_errors_come_in_openais_shape_and_before_a_stream(client):
    with pytest.raises(openai.NotFoundError, match="talker"):
        client.completions.create(model="gpt-4", prompt="a")
    with pytest.raises(openai.BadRequestError, match="top_p must be at most 1"):
        client.completions.create(model="talker", prompt="a", top_p=2, stream=True)
    with pytest.raises(openai.BadRequestError, match="dimensions"):
        client.embeddings.create(model="sorter", input="a", dimensions=8)


def test_a_prompt_must_fit_the_context_and_openais_reply_ends_with_it():
    with serving([write_checkpoint("brief", "qwen3")], max_output_tokens=200) as server:
        long = [*CHAT, {"role": "assistant", "content": "name " * 200}, CHAT[1]]
        reply = server.post("/v1/chat/completions", json={"messages": long, "stream": True})
        assert reply.status_code == 422 and "context of 128" in reply.text
        body = {"messages": CHAT, "min_new_tokens": 200, "top_p": 0, "stop": "", "metadata": {}}
        assert server.post("/v1/chat/completions", json=body).json()["usage"]["total_tokens"] == 129
        assert server.post("/generate", json={"inputs": "a"}).json()["tokens"] == 200


@pytest.mark.parametrize(
    "path, body",
    [
        ("/classify", {"inputs": {"text": "good", "text_pair": "bad"}}),
        ("/answer", {"inputs": {"question": "Which?", "context": "mine"}, "context": "other"}),
        ("/generate", {"inputs": "a", "model": "talker", "next_tokens": 2, "top_k": 1}),
    ],
)
def test_nothing_in_a_request_is_passed_over(server, path, body):
    assert server.post(path, json=body).status_code == 422


def test_one_request_cannot_take_the_whole_batch(server):
    with post_raw(server, "/generate", ENDLESS | {"inputs": ["a"] * 300}):
        wait_for(lambda: server.models["talker"]._decoding._decoder.running)
        body = {"inputs": "a", "model": "talker", "max_new_tokens": 2}
        assert server.post("/generate", json=body).json()["tokens"] == 2
    wait_for(lambda: not server.models["talker"]._decoding.has_work)


def at_once(server, requests):
    """They all wait before any is served."""
    with ThreadPoolExecutor(len(requests)) as pool:
        with paused(server.models["sorter"]):
            replies = [pool.submit(server.post, path, json=body) for path, body in requests]
            lanes = [
                vars(x).get(y) for x in server.models.values() for y in ("_batches", "_decoding")
            ]

            def waiting():
                jobs = [job for lane in lanes for job in getattr(lane, "_jobs", ())]
                seats = [x for lane in lanes for x in list(getattr(lane, "seats", ())) if x.waiting]
                return len(jobs) - 1 + len(seats)

            wait_for(lambda: waiting() == len(requests))
        return [each.result() for each in replies]


def test_requests_share_a_batch_and_a_bad_one_fails_alone(server, local, monkeypatch):
    texts, name = [f"name {n}" for n in range(12)], "headway_batch_size_count"
    expected = rounded(list(map(fields_of, local["sorter"].classify(texts))))
    before = metric(server, name, model="sorter")
    replies = at_once(server, [("/classify", {"inputs": text}) for text in texts])
    assert [each.json() for each in replies] == expected
    assert metric(server, name, model="sorter") == before + 2  # the pause, and all of them

    def each(self, texts, *others, each=Classifier.each):
        assert "poison" not in texts, texts
        return each(self, texts, *others)

    monkeypatch.setattr(Classifier, "each", each)
    bad, *replies = at_once(server, [("/classify", {"inputs": x}) for x in ["poison", *texts]])
    assert bad.status_code == 500 and [each.json() for each in replies] == expected


def test_a_long_request_lets_a_short_one_pass(server):
    order = []
    server.event_hooks["response"].append(lambda reply: order.append(len(reply.request.content)))
    at_once(server, [("/classify", {"inputs": x}) for x in (["name " * 50] * 1000, "name")])
    server.event_hooks["response"].clear()
    assert order == sorted(order)


def test_sequences_share_the_loop_each_with_its_own_settings_and_seed(server, local):
    ways = [{"temperature": 1 + n / 4, "seed": n, "max_new_tokens": 5 + 3 * n} for n in range(5)]
    ways += [{"beams": 3, "max_new_tokens": 7}, {"top_k": 3, "seed": 1, "max_new_tokens": 150}]
    expected = [fields_of(local["talker"].generate("The", **way)) for way in ways]
    before = metric(server, "headway_batch_size_count", work="decoding")
    replies = at_once(
        server, [("/generate", {"inputs": "The", "model": "talker"} | x) for x in ways]
    )
    assert [each.json() for each in replies] == expected
    steps = metric(server, "headway_batch_size_count", work="decoding") - before
    assert steps <= max(each["tokens"] for each in expected) + 1

    tasks = "translate", "summarize", "translate"
    replies = at_once(
        server, [(f"/{task}", {"inputs": TEXTS, "model": "rewriter"}) for task in tasks]
    )
    expected = [list(map(fields_of, getattr(local["rewriter"], task)(TEXTS))) for task in tasks]
    assert [each.json() for each in replies] == expected


@pytest.mark.parametrize("streams", [False, True])
def test_a_request_joins_a_running_batch_and_one_that_hangs_up_leaves_it(server, local, streams):
    lane = server.models["talker"]._decoding
    streamed = {"prompt": "The", "model": "talker", "stream": True}
    streamed |= {"max_tokens": 100_000, "min_new_tokens": 100_000}
    with post_raw(server, *(("/v1/completions", streamed) if streams else ("/generate", ENDLESS))):
        wait_for(lambda: lane._decoder.running)
        way = {"temperature": 1, "seed": 2, "max_new_tokens": 20}
        reply = server.post("/generate", json={"inputs": "A", "model": "talker", **way})
        assert reply.json()["text"] == local["talker"].generate("A", **way).text
        assert metric(server, "headway_open_requests") == 1
    wait_for(lambda: not (lane.has_work or lane.seats or metric(server, "headway_open_requests")))


@pytest.mark.parametrize("broken", [["next_logits"], ["next_logits", "__init__"]])
def test_the_loop_outlives_a_failure_whose_log_quotes_no_text(server, monkeypatch, caplog, broken):
    body = {"inputs": "private words", "model": "talker", "max_new_tokens": 3}
    server.post("/generate", json=body)
    with monkeypatch.context() as patch:
        for name in broken:
            patch.setattr(Decoder, name, lambda *_, **__: int(body["inputs"]))
        assert server.post("/generate", json=body).json()["error"]["type"] == "server_error"
    assert "ValueError" in caplog.text and "private" not in caplog.text
    assert server.post("/generate", json=body).json()["tokens"] == 3


def test_past_a_limit_the_reply_says_which(zoo):
    limits = {"max_body": 5000, "max_inputs": 4, "max_input_tokens": 300, "max_requests": 2}
    with serving(
        [zoo[x] for x in ("talker", "sorter", "rewriter")], max_output_tokens=50, **limits
    ) as server:

        def refusal(path, status, **sent):
            reply = server.post(path, **sent)
            assert reply.status_code == status
            return reply.json()["error"]["message"]

        assert "5,000 bytes" in refusal("/classify", 413, json={"inputs": "a" * 5000})
        assert "5,000 bytes" in refusal("/classify", 413, content=iter([b" " * 3000] * 2))
        assert "4 inputs" in refusal("/classify", 422, json={"inputs": ["a"] * 5})
        assert "300 tokens" in refusal("/classify", 422, json={"inputs": "a " * 301})
        assert "300 tokens" in refusal(
            "/embed", 422, json={"inputs": ["a"] * 4, "prefix": "a " * 99, "model": "sorter"}
        )
        body = {"prompt": "a", "max_tokens": 51, "model": "talker"}
        assert "50 new" in refusal("/v1/completions", 422, json=body)
        body = {"inputs": "The name. " * 40, "prefix": "a " * 40, "max_new_tokens": 1}
        assert "prefixes" in refusal("/translate", 422, json=body)
        assert "128 tokens" in refusal(
            "/attention", 422, json={"inputs": "a " * 200, "model": "sorter"}
        )
        assert server.post("/classify", json={"inputs": "a " * 300}).is_success

        with paused(server.models["sorter"]):
            waiting = [post_raw(server, "/classify", {"inputs": "a"}) for _ in range(2)]
            wait_for(lambda: metric(server, "headway_open_requests") == 2)
            assert "full" in refusal("/classify", 429, json={"inputs": "a"})
            assert server.get("/health").json()["status"] == "ok"
            waiting.pop().close()
            wait_for(lambda: metric(server, "headway_open_requests") == 1)
        with waiting[0] as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_other_origins_and_rebound_names_are_refused(server):
    own, body = str(server.base_url), {"json": {"inputs": "a"}}
    assert server.post("/classify", headers={"Origin": own}, **body).is_success
    for headers in (
        {"Origin": "http://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "elsewhere.example", "Origin": "http://elsewhere.example"},
        {"Host": "127.0.0.1.elsewhere.example"},
        {"Host": "["},
    ):
        assert server.post("/classify", headers=headers, **body).status_code == 403
        assert "access-control-allow-origin" not in server.options("/", headers=headers).headers
    reply = server.post(
        "/classify", content='{"inputs": "a"}', headers={"Content-Type": "text/plain"}
    )
    assert reply.status_code == 422 and "application/json" in reply.text


def test_a_key_guards_all_but_health_and_the_playground(zoo):
    with serving([zoo["sorter"]], key="sesame") as server:
        assert all(server.get(x).is_success for x in ("/", "/health", "/static/pages.js"))
        for wrong in {}, {"Authorization": "Bearer sesam"}, {"Authorization": b"Bearer \xe9"}:
            for path in "/metrics", "/docs", "/openapi.json", "/v1/models", "/static/../metrics":
                assert server.get(path, headers=wrong).status_code == 401
            assert server.post("/classify", json={"inputs": "a"}, headers=wrong).status_code == 401
        right = {"Authorization": "Bearer sesame", "Host": "models.example"}
        assert server.post("/classify", json={"inputs": "a"}, headers=right).is_success


def test_the_docs_list_each_option_and_load_nothing(server):
    schemas, page = server.get("/openapi.json").json()["components"]["schemas"], server.get("/docs")
    assert {"inputs", "model", "target_lang", "beams"} < schemas["Translate"]["properties"].keys()
    assert "no_answer_threshold" in page.text and not re.search("https?:|context_file", page.text)


_SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([10**400, 0, 1, 2])
)
_STRINGS = st.text(st.characters(exclude_categories=()), max_size=6) | st.sampled_from(
    ["user", "a b", "\ud800"]
)
_KEYS = st.sampled_from(["text", "pair", "question", "context", "role", "content", "messages"])
_VALUES = st.recursive(
    _SCALARS | _STRINGS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(_KEYS | _STRINGS, inner, max_size=3)
    ),
    max_leaves=6,
)
_GOOD = {f"/{task}": {"inputs": "a b"} for task in [*USE, "attention"]}
_GOOD["/v1/completions"], _GOOD["/v1/embeddings"] = {"prompt": "a"}, {"input": "a"}
_GOOD["/v1/chat/completions"] = {"messages": CHAT, "max_tokens": 3}


@pytest.fixture(scope="module")
def strict_server(zoo):
    with serving(zoo.values(), max_output_tokens=8) as client:
        client.api = client.get("/openapi.json").json()
        yield client


@settings(max_examples=400)
@given(st.data())
def test_no_body_makes_the_server_fail(strict_server, data):
    path, api = data.draw(st.sampled_from(list(_GOOD))), strict_server.api
    schema = api["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    names = list(api["components"]["schemas"][schema["$ref"].split("/")[-1]]["properties"])
    able = {"/classify": ["sorter"], "/answer": ["finder"], "/tag": ["tagger"]}
    model = data.draw(st.sampled_from(able.get(path, ["talker", "rewriter"])))
    odd = data.draw(st.dictionaries(st.sampled_from(names), _VALUES, min_size=1, max_size=2))
    body = {"model": model} | _GOOD[path] | ({"max_new_tokens": 3} if "beams" in names else {})
    reply = strict_server.post(path, content=json.dumps(body | odd), headers=JSON)
    assert reply.is_success or (reply.status_code < 500 and reply.json()["error"]["message"])


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff\xfe\xfd", b"[" * 100_000, b"1" * 5000, b"[]"], ids=len
)
def test_a_malformed_body_is_refused(server, body):
    reply = server.post("/classify", content=body, headers=JSON)
    assert reply.status_code in (400, 422) and reply.json()["error"]["type"]


def test_the_command_refuses_an_unsafe_or_impossible_start(zoo, server, monkeypatch):
    monkeypatch.delenv("HEADWAY_API_KEY", raising=False)
    Path("empty").write_text("\n")
    for words, message in (
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--api-key-file", "empty"], "not empty"),
        (["--api-key-file", "absent"], "Cannot read"),
        (["--port", server.base_url.port], "Cannot listen"),
        (["--port", 0, zoo["sorter"]], "Two models"),
    ):
        with pytest.raises(OptionError, match=message):
            command("serve", zoo["sorter"], *words)


def test_sigterm_lets_a_stream_finish_and_no_text_is_logged(zoo):
    words = [sys.executable, "-m", "headway", "serve", zoo["talker"], "--port", "0"]
    environment = os.environ | {"HEADWAY_API_KEY": "sesame"}
    with subprocess.Popen(
        words, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            url = next(
                filter(None, (re.search(r"http://127.0.0.1:\d+", x) for x in process.stderr))
            )[0]
            assert httpx.get(f"{url}/v1/models?private").status_code == 401
            stream = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame").completions.create(
                model="talker", prompt="private", max_tokens=2000, stream=True,
                stream_options={"include_usage": True}, extra_body={"min_new_tokens": 2000},
            )  # fmt: skip
            next(stream)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].usage.completion_tokens == 2000
            assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
        finally:
            process.kill()
