"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "headway_requests",
            "499 is a client that hung up.",
            ["route", "status"],
            registry=registry,
        )
        self.seconds = Histogram(
            "headway_request_seconds", "Up to the reply's last byte.", ["route"], registry=registry
        )
        self.open = Gauge("headway_open_requests", "Running or waiting.", registry=registry)
        self.batches = Histogram(
            "headway_batch_size",
            "Inputs in a batch that is read, or sequences in a step of decoding.",
            ["model", "work"],
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
