"""A real server on loopback, in a thread of this process."""

import socket
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn
from checkpoints import write_checkpoint
from prometheus_client.parser import text_string_to_metric_families

from headway.options import RuntimeOptions, ServeOptions
from headway.server.app import create_app
from headway.server.served import Served

MARKUP = "<img src=x onerror=alert(1)>"
PRESETS = {"translation_en_to_de": {"prefix": "de: ", "num_beams": 2, "max_length": 12}}
PRESETS["summarization"] = {"prefix": "sum: ", "num_beams": 2, "max_length": 12}


def write_zoo(folder):
    """A small random model for each task, by its name."""
    tags = "O", f"B-{MARKUP}", f"I-{MARKUP}"
    folders = [
        write_checkpoint(folder / "sorter", "bert", "classify", ("no", MARKUP, "yes")),
        write_checkpoint(folder / "talker", "qwen3", max_position_embeddings=200_000),
        write_checkpoint(folder / "rewriter", "t5", task_specific_params=PRESETS),
        write_checkpoint(folder / "finder", "roberta", "answer"),
        write_checkpoint(folder / "tagger", "roberta", "tag", tags),
    ]
    return {each.name: each for each in folders}


@contextmanager
def serving(folders, key=None, precision="fp32", **limits):
    """Gives a client, whose `models` are the server's."""
    models = [Served.open(str(x), RuntimeOptions(precision=precision, quiet=True)) for x in folders]
    app = create_app(models, ServeOptions(**limits), key)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                client.models = {model.name: model for model in models}
                yield client
        finally:
            server.should_exit = True
            thread.join()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(x.value for x in samples if labels.items() <= x.labels.items())


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def paused(model):
    """Holds the worker, so that requests pile up."""
    from headway.server.worker import Job

    begun, done = threading.Event(), threading.Event()
    model._batches.submit(Job("pause", lambda _: [begun.set() or done.wait(60)], [None], [0]))
    begun.wait(60)
    try:
        yield
    finally:
        done.set()
