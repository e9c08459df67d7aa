"""Finds and reads whole traces. `trace_slots` says where in `spans` each one lies."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from stagewatch_collector.model.span import Span
from stagewatch_collector.storage import keys
from stagewatch_collector.storage.database import Database
from stagewatch_collector.storage.pending.backlog import Batch
from stagewatch_collector.storage.span_rows import COLUMNS, StoredTrace, changes, to_traces

KEYS_AT_ONCE = 5_000  # a server limits the length of a parameter

_PLACE = ["trace_key", "slot", "arrived_ns"]
_LONGEST_TRACE_NS = 2 * 86_400 * 10**9


def count_spans(database: Database) -> int:
    return int(database.query("SELECT count() FROM spans FINAL")[0][0])


def find_traces(
    database: Database, trace_ids: Collection[str], in_memory: Sequence[Batch]
) -> dict[str, list[Span]]:
    wanted = sorted({text.lower() for text in trace_ids if re.fullmatch(r"[0-9a-fA-F]{32}", text)})
    found = {}
    for first in range(0, len(wanted), KEYS_AT_ONCE):
        ids = bytes.fromhex("".join(wanted[first : first + KEYS_AT_ONCE]))
        for trace in read_traces(database, keys.trace_keys(ids), in_memory):
            found[trace.spans[0].trace_id] = trace.spans
    return {trace_id: found[trace_id] for trace_id in wanted if trace_id in found}


def places_of(batches: Sequence[Batch]) -> pa.Table:
    spans = pa.concat_tables([batch.spans.select(_PLACE) for batch in batches])
    columns = [spans[name].to_numpy() for name in _PLACE]
    order = np.lexsort(columns)
    return spans.take(order[np.logical_or.reduce([changes(column[order]) for column in columns])])


def index_places(database: Database, places: pa.Table) -> None:
    """Record where spans lie, before reading their traces.

    Then, of two collectors that each got a part of a trace, the one that reads last sees all of it.
    """
    database.insert_arrow("trace_slots", places)


def earliest_arrival(places: pa.Table) -> int:
    """A span arrives after it starts, so nothing of these traces came long before their first span here."""
    first_ns: int = min(pc.min(places["slot"]).as_py() * 10**9, pc.min(places["arrived_ns"]).as_py())
    return first_ns - _LONGEST_TRACE_NS


def read_traces(
    database: Database, trace_keys: npt.NDArray[np.uint64], in_memory: Sequence[Batch], since_ns: int = 0
) -> Iterator[StoredTrace]:
    """The whole of each trace. Only the spans that `in_memory` lacks are read from storage."""
    elsewhere = "arrived_ns >= {since:Int64} AND arrived_ns NOT IN {known:Array(Int64)}"
    in_memory = in_memory[-KEYS_AT_ONCE:]
    wanted = "SELECT arrayJoin(reinterpret(unhex({keys:String}), 'Array(UInt64)'))"  # a list is slow to parse
    stored = database.query_arrow(
        f"SELECT {', '.join(COLUMNS.names)} FROM spans PREWHERE (slot, trace_key) IN "
        f"(SELECT slot, trace_key FROM trace_slots PREWHERE trace_key IN ({wanted}) WHERE {elsewhere})",
        {
            "keys": trace_keys.astype("<u8").tobytes().hex(),
            "since": since_ns,
            "known": [batch.arrived_ns for batch in in_memory],
        },
        timed=False,
    )
    parts = [stored.cast(COLUMNS)] if stored.num_rows else []
    if in_memory:
        held = pa.concat_tables([batch.spans.select(COLUMNS.names) for batch in in_memory])
        parts.append(held.filter(pc.is_in(held["trace_key"], pa.array(trace_keys))).cast(COLUMNS))
    return to_traces(pa.concat_tables(parts)) if any(part.num_rows for part in parts) else iter(())
