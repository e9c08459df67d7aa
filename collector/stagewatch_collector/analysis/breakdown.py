"""Where a cohort's latency goes. Rows are means, so they add up to its mean latency."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

from stagewatch_collector.analysis.budgets.status import budget_for
from stagewatch_collector.analysis.devices.gpu_state import GpuState, gpu_states, has_gpu_state
from stagewatch_collector.analysis.pipelines import latency_of, resolve_pipeline, why_empty
from stagewatch_collector.analysis.results import Latency, Row, to_ms
from stagewatch_collector.analysis.source import Source
from stagewatch_collector.analysis.wording import format_ms
from stagewatch_collector.budgets.limits import Limit
from stagewatch_collector.model.selection import Selection
from stagewatch_collector.model.summary import Clock, Path, RowKey
from stagewatch_collector.storage.aggregates.latencies import Spread, latency_spread
from stagewatch_collector.storage.aggregates.rows import RowSums, sum_blame, sum_rows

Cohort = Literal["all", "typical", "tail", "over_budget"]
MAX_PATHS = 100
OTHER_PATHS = RowKey(("(other stages)",), "other", None)


@dataclass(frozen=True)
class BreakdownRow(Row):
    blame_ms: float | None = None  # its mean share of the overrun; only for the `over_budget` cohort
    gpu: GpuState | None = None


@dataclass(frozen=True)
class Breakdown:
    pipeline: str | None
    clock: Clock
    cohort: Cohort
    requests: int = 0
    latency_ms: Latency = field(default_factory=Latency)
    rows: list[BreakdownRow] = field(default_factory=list)  # the largest first
    min_ms: float | None = None  # the cohort's bounds, which select its requests in other routes
    max_ms: float | None = None
    budget_ms: float | None = None  # the clock's highest-percentile limit
    overrun_ms: float | None = None  # the mean; the rows' `blame_ms` add up to it
    notes: list[str] = field(default_factory=list)


def breakdown(source: Source, selection: Selection, cohort: Cohort = "all", *, gpu: bool = True) -> Breakdown:
    return breakdowns(source, selection, [cohort], gpu=gpu)[0]


def breakdowns(
    source: Source, selection: Selection, cohorts: list[Cohort], *, gpu: bool = True
) -> list[Breakdown]:
    """Several cohorts at once, which share their first queries."""
    selection = resolve_pipeline(source, selection)
    limit = budget_for(source, selection, with_stages=False).highest(selection.clock)
    spread = latency_spread(source.store.database, selection)
    if spread is None:
        budget_ms, notes = limit.limit_ms if limit else None, [why_empty(source, selection)]
        return [
            Breakdown(selection.pipeline, selection.clock, cohort, budget_ms=budget_ms, notes=notes)
            for cohort in cohorts
        ]
    # Blame is measured against the typical request, and has a query of its own.
    summed: list[Cohort] = list(
        dict.fromkeys("typical" if cohort == "over_budget" else cohort for cohort in cohorts)
    )
    members = [_members(selection, cohort, spread, limit) for cohort in summed]
    totals = sum_rows(source.store.database, selection, members, spread.fastest)
    sums = dict(zip(summed, totals, strict=True))
    gpu = gpu and has_gpu_state(source, selection)
    return [_breakdown(source, selection, cohort, spread, limit, sums, gpu) for cohort in cohorts]


def _breakdown(
    source: Source,
    selection: Selection,
    cohort: Cohort,
    spread: Spread,
    limit: Limit | None,
    summed: dict[Cohort, RowSums],
    gpu: bool,
) -> Breakdown:
    database = source.store.database
    members = _members(selection, cohort, spread, limit)
    result = Breakdown(
        selection.pipeline,
        selection.clock,
        cohort,
        min_ms=to_ms(members.min_latency_ns),
        max_ms=to_ms(members.max_latency_ns),
        budget_ms=limit.limit_ms if limit else None,
    )
    if cohort != "over_budget":
        sums, notes = summed[cohort], list[str]()
    elif limit is None:
        return replace(result, notes=[f"No budget is set on the {selection.clock} clock."])
    else:
        sums, notes = _blame(source, summed["typical"], members, limit)
    if not sums.requests:
        return replace(result, notes=["No request is over the budget."] if cohort == "over_budget" else [])

    mean_ms = to_ms(sum(sums.critical_ns.values()) / sums.requests)
    latency = latency_of(spread if cohort == "all" else latency_spread(database, members))
    return replace(
        result,
        requests=sums.requests,
        latency_ms=replace(latency, mean=mean_ms),
        rows=_rows(sums, gpu_states(source, members) if gpu else {}, blamed=cohort == "over_budget"),
        overrun_ms=mean_ms - limit.limit_ms if limit and cohort == "over_budget" else None,
        notes=notes,
    )


def _members(selection: Selection, cohort: Cohort, spread: Spread, limit: Limit | None) -> Selection:
    if cohort == "typical":
        return replace(selection, min_latency_ns=spread.p40, max_latency_ns=spread.p60)
    if cohort == "tail":
        return replace(selection, min_latency_ns=spread.p95)
    if cohort == "over_budget" and limit:
        return replace(selection, min_latency_ns=max(limit.limit_ns + 1, selection.min_latency_ns or 0))
    return selection


def _blame(source: Source, usual: RowSums, over: Selection, limit: Limit) -> tuple[RowSums, list[str]]:
    database = source.store.database
    usual_ns = sum(usual.critical_ns.values()) / max(usual.requests, 1)
    if 0 < usual_ns <= limit.limit_ns:  # so a request above the limit has a row above its typical value
        return sum_blame(database, over, limit.limit_ns, usual), []
    note = (
        f"The typical request ({format_ms(to_ms(usual_ns))}) is itself over the budget of "
        f"{format_ms(limit.limit_ms)}, so blame is shared by size."
    )
    return sum_blame(database, over, limit.limit_ns, None), [note] if usual_ns else []


def _rows(sums: RowSums, states: dict[Path, GpuState], blamed: bool) -> list[BreakdownRow]:
    by_path: dict[Path, float] = defaultdict(float)
    for key, sum_ns in sums.critical_ns.items():
        by_path[key.path] += sum_ns
    kept = {(), *sorted(by_path, key=lambda path: (-by_path[path], path))[:MAX_PATHS]}
    critical: dict[RowKey, float] = defaultdict(float)
    blame: dict[RowKey, float] = defaultdict(float)
    for key, sum_ns in sums.critical_ns.items():
        shown = key if key.path in kept else OTHER_PATHS
        critical[shown] += sum_ns / sums.requests
        blame[shown] += sums.blame_ns.get(key, 0) / sums.requests
    mean_ns = sum(critical.values())
    return [
        BreakdownRow(
            *key,
            to_ms(critical[key]),
            critical[key] / mean_ns if mean_ns else 0.0,
            to_ms(blame[key]) if blamed else None,
            states.get(key.path),
        )
        for key in sorted(critical, key=lambda key: (-critical[key], key.path, key.phase or ""))
    ]
