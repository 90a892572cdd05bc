"""Fetching by name, from a mock hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from checkpoints import edit_json, their_network, write_checkpoint
from huggingface_hub import constants
from huggingface_hub.utils import are_progress_bars_disabled

from headway import ModelError
from headway.checkpoint.stored import Stored

NAME, OLD, NEW = "someone/small", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if hub.is_down:
            return self.reply(503)
        if not path.startswith((f"/api/models/{NAME}/", f"/{NAME}/")):
            return self.reply(401, error="RepoNotFound")
        hub.requests.append(path)
        revision, _, name = (
            path.replace("/revision/", "/resolve/").split("/resolve/")[1].partition("/")
        )
        if (commit := hub.revisions.get(revision, revision)) not in (OLD, NEW):
            return self.reply(404, error="RevisionNotFound")
        if not name:
            files = [
                {"rfilename": file.name, "size": file.stat().st_size if hub.gives_sizes else None}
                for file in hub.folder.iterdir()
            ]
            return self.reply(
                200, json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode()
            )
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, error="GatedRepo")
        return self.reply(200, (hub.folder / name).read_bytes(), commit=commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    is_down, gives_sizes, token = False, True, None

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests, self.revisions = folder, [], {"main": OLD, "v1": OLD}

    def fetched(self):
        return {path.rpartition("/")[2] for path in self.requests if "/resolve/" in path}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("hub"), "bert", "classify")
    for needless in "pytorch_model.bin", "tf_model.h5", "vocab.txt", "README.md", "custom.py":
        (folder / needless).write_text("not to be fetched")
    return folder


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    server = Hub(Path(shutil.copytree(checkpoint, tmp_path / "served")))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    yield server
    server.stop()


NEEDED = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}


def test_only_the_files_needed_are_fetched_and_only_once(hub):
    stored = Stored(NAME)
    assert (stored.name, stored.location) == (NAME, f"{NAME}@{OLD}")
    assert hub.fetched() == {"config.json"}
    sizes = [(hub.folder / name).stat().st_size for name in NEEDED - {"config.json"}]
    assert stored.download_bytes == sum(sizes)
    assert stored.bundle().info["labels"] == ["no", "maybe", "yes"]
    assert hub.fetched() == NEEDED and stored.download_bytes == 0
    hub.requests.clear()
    Stored(NAME).bundle()
    assert len(hub.requests) == 1


def test_shards_are_fetched_and_sized_without_the_hubs_help(hub):
    network, size = their_network(hub.folder, "classify"), (hub.folder / "model.safetensors").stat()
    (hub.folder / "model.safetensors").unlink()
    network.save_pretrained(hub.folder, max_shard_size="60kB")
    hub.gives_sizes = False
    stored = Stored(NAME)
    assert stored.download_bytes == pytest.approx(size.st_size, rel=0.15)
    stored.bundle()
    assert stored.download_bytes == 0 and "pytorch_model.bin" not in hub.fetched()


def test_a_model_stays_at_the_commit_it_was_opened_at(hub):
    stored = Stored(NAME)
    hub.revisions["main"] = NEW
    stored.bundle()
    assert not any(NEW in path for path in hub.requests)
    assert Stored(stored.location).location == stored.location != Stored(NAME).location
    pinned = Stored(f"{NAME}@v1")
    assert (pinned.name, pinned.location) == (f"{NAME}@v1", stored.location)


@pytest.mark.parametrize("fault", ["offline", "down", "unreachable"])
def test_the_cache_serves_when_the_hub_does_not(hub, monkeypatch, fault):
    Stored(NAME).bundle()
    hub.revisions["main"] = NEW
    newer = Stored(NAME).location  # looked at, but its weights were never fetched
    hub.is_down = fault == "down"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    if fault == "unreachable":
        hub.stop()
    for name in NAME, f"{NAME}@{OLD}":
        assert Stored(name).location == f"{NAME}@{OLD}" and Stored(name).download_bytes == 0
        Stored(name).bundle()
    way_out = "unset HF_HUB_OFFLINE" if fault == "offline" else "Try again"
    with pytest.raises(ModelError, match=f"it is not in the cache.*{way_out}"):
        Stored("someone/else")
    with pytest.raises(ModelError, match=f"model.safetensors of .* not in the cache.*{way_out}"):
        Stored(newer).network()


def test_an_unsupported_architecture_costs_no_weights(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    with pytest.raises(ModelError, match=f"{NAME}: its architecture is 'mamba'; supported are"):
        Stored(NAME)
    assert hub.fetched() == {"config.json"}


def test_a_gated_model_takes_the_usual_token(hub, monkeypatch):
    hub.token = "hf_granted"
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        Stored(NAME)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    Stored(NAME).bundle()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/smal", "no model folder at someone/smal, and the hub offers no model"),
        ("some--one", "no model of that name"),
        (f"{NAME}@v9", "no revision 'v9'"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, message):
    with pytest.raises(ModelError, match=message):
        Stored(name)


@pytest.mark.parametrize("path", ["./m", "m/", "a/b/c", "~/no-such-m", "my model", Path(NAME)])
def test_a_mistyped_path_is_not_looked_up(hub, path):
    with pytest.raises(ModelError, match=r"no model folder at [^,]*\. `headway train`"):
        Stored(path)


def test_a_folder_outranks_a_hub_name(hub):
    shutil.copytree(hub.folder, NAME)
    stored = Stored(NAME)
    assert (stored.name, stored.location) == ("small", str(Path(NAME).resolve()))
    assert stored.download_bytes == 0 and not hub.requests
    with pytest.raises(ModelError, match="is a file"):
        Stored(f"{NAME}/config.json")


@pytest.mark.parametrize("quiet", [False, True])
def test_quiet_hides_the_progress_bars_and_changes_no_setting(hub, capsys, monkeypatch, quiet):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # bars even without a terminal
    disabled = are_progress_bars_disabled()
    capsys.readouterr()
    Stored(NAME, quiet=quiet).bundle()
    assert ("model.safetensors" in capsys.readouterr().err) == (not quiet and not disabled)
    assert are_progress_bars_disabled() == disabled
