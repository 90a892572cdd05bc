"""The server on loopback. Its clients share the cores with it."""

import asyncio
import json
import random
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import aiohttp
import numpy as np
import psutil
import torch

import headway
from benchmarks import texts
from benchmarks.commands import SST2
from benchmarks.process import compile_kernels, report
from benchmarks.race import Contender, race

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE = sys.executable, "-m", "headway", "serve", "--quiet"
_NEW = 64


@contextmanager
def server(*command: object) -> Iterator[tuple[str, psutil.Process]]:
    """The command ends where a port belongs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    with subprocess.Popen(list(map(str, (*command, port)))) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()


def _clients(count: int, ask: Callable) -> Callable[[Sequence], list]:
    """Each asks for the next item as soon as it has its reply."""

    async def run(items: Sequence) -> list:
        results, coming = [None] * len(items), enumerate(items)

        async def client(session: aiohttp.ClientSession) -> None:
            for place, item in coming:
                results[place] = await ask(session, item)

        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await asyncio.gather(*(client(session) for _ in range(count)))
        return results

    return lambda items: asyncio.run(run(items))


def _label_from(url: str) -> Callable:
    async def ask(session: aiohttp.ClientSession, text: str) -> str:
        async with session.post(url, json={"inputs": text}) as reply:
            return (await reply.json())["label"]

    return ask


def _reply_from(url: str, extra: dict, new: int = _NEW) -> Callable:
    async def ask(session: aiohttp.ClientSession, text: str) -> str:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": new, **extra}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
            events = [json.loads(line[5:]) async for line in reply.content if b"{" in line]
        assert events[-1]["usage"]["completion_tokens"] == new
        return "".join(x["delta"].get("content") or "" for e in events for x in e["choices"])

    return ask


def _ratio(name: str, ratio: float, target: float) -> None:
    report(f"    against {name}", f"{ratio:9.2f}x", f"{target}x", ratio >= target)


def classify(data: Path, folder: Path) -> None:
    compile_kernels()
    reviews = texts.column(data / "sst2/test.csv")[:1200]
    with server(sys.executable, "-m", "benchmarks.pipeline_server", SST2) as (peer, _):
        for precision in "auto", "int8":
            with server(*SERVE, SST2, "--precision", precision, "--port") as (url, _):
                _classify_at(url, peer, headway.load(SST2, precision=precision), reviews, precision)


def _classify_at(url: str, peer: str, model: headway.Model, reviews: list, precision: str) -> None:
    ours, ways = _label_from(f"{url}/classify"), ("classify", "classify-in-turn")
    laps = race(
        reviews,
        {
            "server": Contender(_clients(32, ours)),
            "bulk": Contender(lambda items: [x.label for x in model.classify(items)]),
            **{x: Contender(_clients(32, _label_from(f"{peer}/{x}")), 10) for x in ways},
        },
    )
    rate, same = (
        laps["server"].rate,
        np.mean(np.equal(laps["server"].results, laps["bulk"].results)),
    )
    report(f"32 clients, {precision}", f"{rate:9.1f} texts/s; {same:.1%} as in bulk")
    _ratio("Python in bulk", rate / laps["bulk"].rate, 0.8)
    _ratio("a pipeline behind FastAPI", rate / max(laps[x].rate for x in ways), 5)
    alone = Contender(lambda items: list(map(model.classify, items)))
    laps = race(reviews[:200], {"server": Contender(_clients(1, ours)), "Python": alone})
    served, called = (1000 / lap.rate for lap in laps.values())
    figures = f"{served:9.2f} ms, {served - called:+.2f} on Python's {called:.2f}"
    report(f"One client, {precision}", figures, "3 ms", served - called <= 3)


def chat(data: Path, folder: Path) -> None:
    from benchmarks.llama import convert

    if not (llama := shutil.which("llama-server")):
        sys.exit("This row needs llama-server on PATH, from conda-forge's llama.cpp.")
    compile_kernels()
    prompts = texts.column(data / "banking77/test.csv")[::190][:16]
    lengths, threads = {"min_new_tokens": _NEW, "max_new_tokens": _NEW}, torch.get_num_threads()
    contenders = {}
    with ExitStack() as servers:
        for x in "auto", "int8":
            url, _ = servers.enter_context(server(*SERVE, CHAT, "--precision", x, "--port"))
            contenders[x] = Contender(_clients(16, _reply_from(url, {"min_new_tokens": _NEW})))
            contenders[f"Python, {x}"] = Contender(
                lambda items, model=headway.load(CHAT, precision=x): model.generate(  # noqa: B008
                    items, chat=True, temperature=0, **lengths
                )
            )
        for flash in "on", "off":
            settings = "-np", 16, "-c", 16 * 256, "-t", threads, "-fa", flash, "--log-disable"
            command = llama, "-m", convert(CHAT, folder, with_vocabulary=True), *settings, "--port"
            url, _ = servers.enter_context(server(*command))
            contenders[flash] = Contender(_clients(16, _reply_from(url, {"ignore_eos": True})))
        laps = race(prompts, contenders)
    theirs = max(laps["on"], laps["off"], key=lambda lap: lap.rate)
    report("llama-server Q8_0", f"{theirs.rate * _NEW:9.1f} tokens/s; {theirs.results[0][:40]!r}")
    for x in "auto", "int8":
        report(
            f"16 streams, {x}", f"{laps[x].rate * _NEW:9.1f} tokens/s; {laps[x].results[0][:40]!r}"
        )
        _ratio("Python's batch of 16", laps[x].rate / laps[f"Python, {x}"].rate, 0.7)
        _ratio("llama-server", laps[x].rate / theirs.rate, 1)


def overload(data: Path, folder: Path, minutes: float = 10) -> None:
    """Labels and chats each arrive at the rate that would fill the server alone."""
    compile_kernels()
    reviews = texts.column(data / "sst2/test.csv")
    with server(*SERVE, SST2, CHAT, "--port") as (url, process):
        asks = _label_from(f"{url}/classify"), _reply_from(url, {"min_new_tokens": 16}, 16)
        rates = [
            race(reviews[:count], {"": Contender(_clients(32, ask))}, 1)[""].rate
            for ask, count in zip(asks, (1000, 64), strict=True)
        ]
        outcomes, memory, waits = asyncio.run(_flood(url, process, asks, rates, reviews, minutes))
    report("Offered", f"{rates[0]:.0f} labels and {rates[1]:.1f} chats a second")
    failed = any(name.startswith(("5", "broken")) for name in outcomes)
    report(
        "Outcomes",
        ", ".join(f"{x}: {n:,}" for x, n in sorted(outcomes.items())),
        "no 5xx",
        not failed,
    )
    peaks = [part.max() / 1e6 for part in np.array_split(memory, 5)]
    figures = ", ".join(f"{peak:,.0f}" for peak in peaks) + " MB"
    report("Peak memory in each fifth", figures, "flat", peaks[-1] < 1.02 * peaks[1])
    middle, high, longest = 1000 * np.percentile(waits, [50, 99, 100])
    figures = f"median {middle:.1f} ms, 99th percentile {high:.0f}, longest {longest:.0f}"
    report("/health", figures, "prompt", high < 100)


async def _flood(
    url: str, process: psutil.Process, asks: Sequence, rates: list, reviews: list, minutes: float
) -> tuple[Counter, list, list]:
    outcomes, memory, waits, draw = Counter(), [], [], random.Random(0)
    malformed = b'{"inputs": ', b"\xff\xfe", b"[" * 5000, b'{"inputs": 7}', b" " * 2_100_000

    async def request(ask: Callable) -> None:
        try:
            if (chance := draw.random()) < 0.05:
                body = draw.choices(malformed, [20, 20, 20, 20, 1])[0]
                await session.post(
                    f"{url}/classify",
                    data=aiohttp.BytesPayload(body, content_type="application/json"),
                )
            async with asyncio.timeout(draw.expovariate(4) if chance < 0.15 else None):
                await ask(session, draw.choice(reviews))
            outcomes["200 " + ("labels", "chats")[asks.index(ask)]] += 1
        except TimeoutError:
            outcomes["hung up"] += 1
        except aiohttp.ClientResponseError as error:
            outcomes[str(error.status)] += 1
        except (aiohttp.ClientError, AssertionError, KeyError) as error:
            outcomes[f"broken by {type(error).__name__}"] += 1

    async def arrivals() -> None:
        due = time.monotonic()
        while (due := due + draw.expovariate(1.05 * sum(rates))) < end:
            await asyncio.sleep(due - time.monotonic())
            group.create_task(request(draw.choices(asks, rates)[0]))

    end, connector = (
        time.monotonic() + 60 * minutes,
        aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
    )
    async with (
        aiohttp.ClientSession(connector=connector, raise_for_status=True) as session,
        asyncio.TaskGroup() as group,
    ):
        group.create_task(arrivals())
        while (started := time.monotonic()) < end:
            async with session.get(f"{url}/health"):
                waits.append(time.monotonic() - started)
            memory.append(process.memory_info().rss)
            await asyncio.sleep(0.25)
    return outcomes, memory, waits
