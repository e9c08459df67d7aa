"""Sums of critical time and of blame, row by row."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stagewatch_collector.model.selection import Selection
from stagewatch_collector.model.summary import RowKey
from stagewatch_collector.storage.database import Database
from stagewatch_collector.storage.filters import REQUESTS, condition, latency_column
from stagewatch_collector.storage.keys import parse_row_key


class RowSums(NamedTuple):
    """One query gives both the sums and the count, so their quotients add up even while requests arrive."""

    requests: int
    critical_ns: dict[RowKey, float]
    blame_ns: dict[RowKey, float]
    stored_keys: dict[RowKey, str]


def sum_rows(
    database: Database, selection: Selection, cohorts: Sequence[Selection], fastest_ns: int
) -> list[RowSums]:
    """The cohorts differ from the selection only in their latency bounds, and share one scan."""
    where, parameters = condition(selection)
    latency, clock = latency_column(selection), selection.clock
    counts, sums = [], []
    for cohort in cohorts:
        bounds = {">=": cohort.min_latency_ns, "<=": cohort.max_latency_ns}
        within = [f"{latency} {sign} {bound:d}" for sign, bound in bounds.items() if bound is not None]
        counts.append(f"countIf({' AND '.join(['position <= 1', *within])})")
        sums.append(f"sumIf(toFloat64(row_ns), {' AND '.join(within) or 'true'})")
    # A request counts at its first row. One that took no time may have none, and only the slower LEFT join
    # keeps it, at position 0.
    join = "ARRAY JOIN" if fastest_ns > 0 else "LEFT ARRAY JOIN"
    rows = database.query(
        f"SELECT key, {', '.join(sums + counts)} FROM {REQUESTS} {join} {clock}_row_keys AS key, "
        f"{clock}_row_ns AS row_ns, arrayEnumerate({clock}_row_ns) AS position WHERE {where} GROUP BY key",
        parameters,
    )
    named = {parse_row_key(row[0]): row for row in rows if row[0]}
    stored_keys = {key: row[0] for key, row in named.items()}
    return [
        RowSums(
            sum(row[n + len(cohorts)] for row in rows),
            {key: row[n] for key, row in named.items() if row[n]},
            {},
            stored_keys,
        )
        for n in range(1, len(cohorts) + 1)
    ]


def sum_blame(database: Database, selection: Selection, limit_ns: int, typical: RowSums | None) -> RowSums:
    """Share each request's overrun among its rows: by their excess over `typical` or, without it, by size."""
    clock, latency = selection.clock, latency_column(selection)
    overrun = f"({latency} - {{limit:Int64}})"
    if typical is None:
        return _sum(database, selection, f"{overrun} * row_ns / {latency}", "", {"limit": limit_ns})
    excesses = (
        "arrayMap((row_key, ns) -> greatest(0, ns - transform(row_key, {keys:Array(String)}, "
        f"{{typical:Array(Float64)}}, toFloat64(0))), {clock}_row_keys, {clock}_row_ns)"
    )
    return _sum(
        database,
        selection,
        f"{overrun} * excess_share",
        f", arrayMap((excess, whole) -> excess / whole, {excesses}, "
        f"arrayWithConstant(length({clock}_row_ns), arraySum({excesses}))) AS excess_share",
        {
            "limit": limit_ns,
            "keys": [typical.stored_keys[key] for key in typical.critical_ns],
            "typical": [sum_ns / typical.requests for sum_ns in typical.critical_ns.values()],
        },
    )


def _sum(
    database: Database, selection: Selection, blame: str, joined: str, parameters: Mapping[str, object]
) -> RowSums:
    where, selected = condition(selection)
    keys, times = f"{selection.clock}_row_keys", f"{selection.clock}_row_ns"
    rows = database.query(
        f"SELECT key, countIf(position = 1), sum(toFloat64(row_ns)), sum({blame}) FROM {REQUESTS} "
        f"ARRAY JOIN {keys} AS key, {times} AS row_ns, arrayEnumerate({times}) AS position{joined} "
        f"WHERE {where} GROUP BY key",
        {**selected, **parameters},
    )
    named = {parse_row_key(row[0]): row for row in rows}
    return RowSums(
        sum(row[1] for row in rows),
        {key: row[2] for key, row in named.items()},
        {key: row[3] for key, row in named.items()},
        {key: row[0] for key, row in named.items()},
    )
