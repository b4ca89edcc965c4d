"""OpenTelemetry traces of calls. Its standard variables turn them on, and only then is it imported."""

import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from lorakeet import __version__
from lorakeet.common.errors import StartupError, first_line, quoted
from lorakeet.scheduler.services.accounting import Account

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

SWITCHES = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
NANOSECONDS = 10**9  # in a second


def open_tracing(model: str) -> "Tracing | None":
    is_asked_for = any(os.environ.get(name) for name in SWITCHES)
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if not is_asked_for or is_disabled or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        return Tracing(_exporter(), model)
    except (OSError, ValueError) as error:
        raise StartupError(f"OpenTelemetry's variables cannot be followed: {first_line(error)}") from error


class Tracing:
    """A call's spans are made when it ends, so tracing costs its steps nothing. Another thread sends them."""

    def __init__(self, exporter: "SpanExporter", model: str) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        defaults = Resource.create({"service.name": "lorakeet", "service.version": __version__})
        self._provider = TracerProvider(resource=defaults.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("lorakeet", __version__)
        self._model = model

    def close(self) -> None:
        """Sends the spans that are left. It blocks."""
        self._provider.shutdown()

    def record(self, account: Account, metadata: Iterable[tuple[str, str | bytes]]) -> str:
        """Returns the trace's id. The call's `metadata` may name a parent."""
        from opentelemetry import propagate, trace

        parent = propagate.extract({name: value for name, value in metadata if isinstance(value, str)})
        stage_start = time.time_ns() - int(sum(account.stages) * NANOSECONDS)
        call = self._tracer.start_span(
            f"lorakeet.v1.InferenceService/{account.method}",
            parent,
            trace.SpanKind.SERVER,
            self._attributes(account),
            start_time=stage_start,
        )
        if account.is_error:
            call.set_status(trace.StatusCode.ERROR, account.status)
        for stage, seconds in account.stages._asdict().items():
            span = self._tracer.start_span(stage, trace.set_span_in_context(call), start_time=stage_start)
            stage_start += int(seconds * NANOSECONDS)
            span.end(stage_start)
        call.end(stage_start)
        return trace.format_trace_id(call.get_span_context().trace_id)

    def _attributes(self, account: Account) -> dict[str, str | int]:
        return {
            "gen_ai.request.model": account.adapter or self._model,
            "gen_ai.response.id": account.request_id,
            "gen_ai.usage.input_tokens": account.prompt_tokens,
            "gen_ai.usage.output_tokens": account.generated_tokens,
            "lorakeet.adapter": account.adapter,
            "lorakeet.adapter_version": account.version,
            "lorakeet.tenant": account.tenant,
            "lorakeet.status": account.status,
        }


def _exporter() -> "SpanExporter":
    """Each exporter reads its endpoint, headers and certificates from the environment."""
    kind = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if kind == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if kind != "otlp":
        raise ValueError(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {quoted(kind)}")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol and protocol != "http/protobuf":
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not {quoted(protocol)}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
