"""What is kept of a call that has ended: its counts, its line in the log, and its trace."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lorakeet.common.errors import quoted
from lorakeet.common.logs import FIELDS
from lorakeet.scheduler.engine.adapter_stats import Answerer, Label
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.engine.timeline import Stages

log = logging.getLogger(__name__)

NO_FAULT = ("OK", "CANCELLED")


@dataclass(frozen=True, kw_only=True)
class Account:
    """It has no error's message, which may quote the prompt."""

    method: str
    request_id: str
    tenant: str
    adapter: str  # as the caller named it
    answerers: Sequence[Answerer] | None  # None if there is no such adapter
    status: str
    stages: Stages
    first_token_seconds: float | None
    prompt_tokens: int
    generated_tokens: int
    cold_loads: int
    tiles: int
    encoded_tiles: int

    @property
    def is_error(self) -> bool:
        return self.status not in NO_FAULT

    @property
    def version(self) -> str:
        return Label.of(self.answerers).version


def count(account: Account, stats: Stats) -> None:
    stats.statuses[account.status] += 1
    counts = stats.adapters.counts_for(account.answerers)
    counts.requests += 1
    counts.errors += account.is_error
    counts.prompt_tokens += account.prompt_tokens
    counts.generated_tokens += account.generated_tokens
    counts.cold_loads += account.cold_loads
    if account.first_token_seconds is not None:
        counts.first_token.add(account.first_token_seconds)


def write_to_log(account: Account, trace_id: str | None) -> None:
    work = f"{account.prompt_tokens} prompt tokens, {account.generated_tokens} generated"
    if any(answerer.version for answerer in account.answerers or ()):
        work += f", by version {account.version}"
    if account.tiles:
        work += f", {account.encoded_tiles} of {account.tiles} tiles encoded"
    log.info(
        "Request %s (tenant %s, adapter %s) ended %s after %.3f s: %s.",
        quoted(account.request_id),
        quoted(account.tenant),
        quoted(account.adapter),
        account.status,
        sum(account.stages),
        work,
        extra={FIELDS: _log_fields(account, trace_id)},
    )


def _log_fields(account: Account, trace_id: str | None) -> dict[str, Any]:
    named = ("method", "request_id", "tenant", "adapter", "version", "status", "prompt_tokens", "generated_tokens")
    fields = {name: getattr(account, name) for name in named}
    for stage, seconds in account.stages._asdict().items():
        fields[f"{stage}_seconds"] = round(seconds, 6)
    if trace_id:
        fields["trace_id"] = trace_id
    return fields
