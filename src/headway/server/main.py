"""Starting and stopping the server."""

import gc
import os
import signal
import socket
import sys

import uvicorn

from headway.errors import OptionError
from headway.options import RuntimeOptions, ServeOptions, as_path
from headway.server.guard import is_loopback

_SECONDS_TO_FINISH = 300


def run(models: list[str], options: ServeOptions, runtime: RuntimeOptions) -> None:
    key = _key(options)
    with _listener(options, key) as listener:  # before the models, which take long to load
        from headway.server.app import create_app
        from headway.server.served import Served

        app = create_app([Served.open(model, runtime) for model in models], options, key)
        gc.freeze()  # later collections need not walk through all that has been loaded
        gc.set_threshold(20_000)  # so they are short, and what failed requests leave goes soon
        config = uvicorn.Config(
            app,
            access_log=False,  # a URL may hold a text
            log_config=None,  # uvicorn's own would close every log handler of the process
            log_level="error",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        server = uvicorn.Server(config)
        signal.signal(signal.SIGTERM, server.handle_exit)  # and then end as a success
        listener.listen()
        host, port = listener.getsockname()[:2]
        if not runtime.quiet or not options.port:
            address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            print(f"Serving at {address}, with a playground there.", file=sys.stderr, flush=True)
        server.run([listener])


def _key(options: ServeOptions) -> str | None:
    key = os.environ.get("HEADWAY_API_KEY") or None
    if options.api_key_file is not None:
        try:
            key = as_path(options.api_key_file).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise OptionError(f"Cannot read {options.api_key_file}: {error.strerror}.") from None
    if key is not None and not ((key := key.strip()).isascii() and key.isprintable() and key):
        raise OptionError("The API key must be one line of ASCII, and not empty.")
    return key


def _listener(options: ServeOptions, key: str | None) -> socket.socket:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4 first
        if key is None and not is_loopback(str(address[0])):
            raise OptionError(
                f"--host {options.host} is open to other machines, so it needs an API key. "
                "Set HEADWAY_API_KEY, or pass --api-key-file."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise OptionError(
            f"Cannot listen on {options.host}:{options.port}: {reason}. Change --host or --port."
        ) from None
    return listener
