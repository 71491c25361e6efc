"""The Prometheus metrics that `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from qsample.runtime.runner import Runner
from qsample.runtime.worker import Job

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, runner: Runner) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"qsample_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"qsample_{name}", text, registry=registry)

        self.requests = counter("requests", "Requests to generate, by how they ended.", "endpoint", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were queued.")
        self._choices = counter("choices", "Choices that have ended.", "finish_reason")
        self._generated = counter("generated_tokens", "Tokens of the choices that have ended.")
        self._drafted = counter("drafted_tokens", "Tokens that speculation guessed.")
        self._accepted = counter("accepted_tokens", "Guesses that were right.")
        self._first_token = Histogram(
            "qsample_time_to_first_token_seconds", "From a request's arrival.", buckets=_SECONDS, registry=registry
        )
        gauge("slots", "Choices that can run at once.").set(runner.slots)
        gauge("live_slots", "Slots in use.").set_function(lambda: runner.worker.load()[0])
        gauge("queue_depth", "Choices that wait for a slot.").set_function(lambda: runner.worker.load()[1])

    def record(self, job: Job, arrival: float) -> None:
        request = job.request
        self._generated.inc(request.generated)
        self._drafted.inc(request.drafted)
        self._accepted.inc(request.accepted)
        if job.first_token_at is not None:
            self._first_token.observe(job.first_token_at - arrival)
        self._choices.labels(request.finish_reason).inc()
