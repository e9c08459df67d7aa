"""Request summaries to columns of the `summaries` table. `summary_rows` reads them back."""

import struct
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Final

import numpy as np
import orjson
import pyarrow as pa

from stagewatch_collector.model.summary import ModelCall, RequestSummary, Rows, Signals, StageSummary
from stagewatch_collector.storage import keys

Columns = dict[str, Any]  # of Arrow arrays

REQUEST_NUMBERS: Final = ("start_ns", "total_ns", "ttft_ns", "span_count", "inter_token_ns", "budget_ns")
CALL_NUMBERS: Final = (
    *("start_offset_ns", "duration_ns", "ttft_ns", "first_chunk_ns", "inter_token_ns"),
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
)
# The rest repeats from call to call, and makes up its key. Signals are not stored.
CALL_TRAITS: Final = tuple(
    field.name for field in fields(ModelCall) if field.name not in {*CALL_NUMBERS, "phases", "signals"}
)
_STAGE_NUMBERS: Final = (
    *("calls", "errors", "start_offset_ns", "wall_ns", "budget_ns"),
    *("idle_ns", "elsewhere_ns", "rest_ns"),
)
_RETIRED: Final = RequestSummary("", "", 0, 0, None, "", 0, {}, {})
_UNKNOWN: Final = -(2**61)
_DAY_NS: Final = 86_400 * 10**9


@dataclass(slots=True)
class _Row:
    """Numbers are packed, and a key that repeats from request to request is a number too."""

    trace_key: int
    trace_id: str
    pipeline: str
    outcome: str
    warnings: list[str]
    signals: bytes
    stage_signals: bytes
    numbers: bytes
    total_rows: bytes
    ttft_rows: bytes
    stages: bytes
    calls: bytes
    phases: bytes
    dimensions: bytes


class _Numbering:
    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def number(self, value: object) -> int:
        number = self._numbers.get(value)
        if number is None:
            number = self._numbers[value] = len(self._numbers)
        return number

    def numbers(self, values: Iterable[object]) -> list[int]:
        return [self.number(value) for value in values]

    def spelt(self, numbers: Any, spell: Callable[[Any], str | bytes]) -> Any:
        texts = pa.array([spell(value) for value in self._numbers], pa.binary())
        return texts.dictionary_encode().take(numbers)


class SummaryColumns:
    """Each summary is packed as it comes, while it is still in the processor's cache."""

    def __init__(self, rules_version: int) -> None:
        self._rules_version = rules_version
        self._rows: list[_Row] = []
        self._row_keys, self._stage_keys = _Numbering(), _Numbering()
        self._call_keys, self._dimensions = _Numbering(), _Numbering()

    def __len__(self) -> int:
        return len(self._rows)

    def add(
        self,
        summary: RequestSummary,
        trace_key: int,
        stored_spans: int,
        arrived_ns: int,
        minutes: Collection[int],
    ) -> None:
        """Add rows that replace the request's earlier summaries, whoever wrote those and whenever.

        One made from fewer spans may lie under another minute, but only one of the `minutes` in which a span
        starts. Retiring all of those in the same insert needs no read and no lock.

        A value that its column cannot hold raises, and nothing is added.
        """
        current, day = keys.minute_of(summary.start_ns), arrived_ns // _DAY_NS
        version = stored_spans << 16 | self._rules_version
        self._rows.append(self._row(summary, trace_key, [current, 0, version, day]))
        for minute in minutes:
            if minute != current:
                self._rows.append(self._row(_RETIRED, trace_key, [minute, 1, version, day]))

    def _row(self, summary: RequestSummary, trace_key: int, numbers: list[int]) -> _Row:
        numbers += [
            summary.start_ns,
            summary.total_ns,
            _known(summary.ttft_ns),
            summary.span_count,
            _known(summary.inter_token_ns),
            _known(summary.budget_ns),
        ]
        return _Row(
            trace_key,
            summary.trace_id,
            summary.pipeline,
            summary.outcome,
            summary.warnings,
            _json(summary.signals),
            _json(_changed_signals(summary.stages)),
            _packed(numbers),
            self._packed_rows(summary.total_rows),
            self._packed_rows(summary.ttft_rows),
            self._packed_stages(summary.stages),
            self._packed_calls(summary.calls),
            _packed([length for call in summary.calls for length in call.phases.values()]),
            _packed(self._dimensions.numbers(summary.dimensions)),
        )

    def _packed_rows(self, rows: Rows) -> bytes:
        numbers = []
        for key, time in rows.items():
            numbers.append(self._row_keys.number(key))
            numbers.append(time)
        return _packed(numbers)

    def _packed_stages(self, stages: list[StageSummary]) -> bytes:
        numbers: list[int] = []
        for stage in stages:
            wall = stage.wall_ns
            numbers += [
                self._stage_keys.number((stage.path, stage.kind)),
                stage.calls,
                stage.errors,
                stage.start_offset_ns,
                wall,
                stage.budget_ns or 0,
                # For a stage that ran once, these three are 0.
                stage.end_offset_ns - stage.start_offset_ns - wall,
                stage.named_wall_ns - wall,
                wall - (stage.longest_ns or 0),
            ]
        return _packed(numbers)

    def _packed_calls(self, calls: list[ModelCall]) -> bytes:
        numbers: list[int] = []
        for call in calls:
            numbers += [self._call_keys.number((_call_traits(call), tuple(call.phases))), len(call.phases)]
            for number in _call_numbers(call):
                numbers.append(_known(number))
        return _packed(numbers)

    def table(self) -> Any:
        rows = self._rows
        _, (minute, retired, version, day, *numbers) = _unpacked(
            [row.numbers for row in rows], 4 + len(REQUEST_NUMBERS)
        )
        offsets, [dimensions] = _unpacked([row.dimensions for row in rows], 1)
        return pa.table(
            {
                "minute": minute.astype(np.uint32),
                "retired": retired.astype(bool),
                "version": version.astype(np.uint64),
                "arrived": pa.array(day.astype(np.int32), pa.date32()),
                "trace_key": pa.array([row.trace_key for row in rows], pa.uint64()),
                "trace_id": pa.array([row.trace_id for row in rows], pa.string()),
                "pipeline": pa.array([row.pipeline for row in rows], pa.string()),
                "outcome": pa.array([row.outcome for row in rows], pa.string()),
                "warnings": pa.array([row.warnings for row in rows], pa.list_(pa.string())),
                "signals": pa.array([row.signals for row in rows], pa.binary()),
                "stage_signals": pa.array([row.stage_signals for row in rows], pa.binary()),
                "dimensions": _lists(
                    offsets, self._dimensions.spelt(dimensions, keys.DIMENSION_SEPARATOR.join)
                ),
                **dict(zip(REQUEST_NUMBERS, map(_nullable, numbers), strict=True)),
                **self._row_columns("total", [row.total_rows for row in rows]),
                **self._row_columns("ttft", [row.ttft_rows for row in rows]),
                **self._stage_columns(),
                **self._call_columns(),
            }
        )

    def _row_columns(self, clock: str, packed: list[bytes]) -> Columns:
        offsets, (row_keys, times) = _unpacked(packed, 2)
        return {
            f"{clock}_row_keys": _lists(offsets, self._row_keys.spelt(row_keys, _key_text)),
            f"{clock}_row_ns": _lists(offsets, times),
        }

    def _stage_columns(self) -> Columns:
        offsets, (stage_keys, *numbers) = _unpacked(
            [row.stages for row in self._rows], 1 + len(_STAGE_NUMBERS)
        )
        values = dict(zip(_STAGE_NUMBERS, numbers, strict=True))
        values["keys"] = self._stage_keys.spelt(stage_keys, _key_text)
        values["names"] = self._stage_keys.spelt(stage_keys, _last_name)
        return {f"stage_{name}": _lists(offsets, each) for name, each in values.items()}

    def _call_columns(self) -> Columns:
        offsets, (call_keys, phase_counts, *numbers) = _unpacked(
            [row.calls for row in self._rows], 2 + len(CALL_NUMBERS)
        )
        _, [lengths] = _unpacked([row.phases for row in self._rows], 1)
        values = dict(zip(CALL_NUMBERS, map(_nullable, numbers), strict=True))
        values["keys"] = self._call_keys.spelt(call_keys, _call_key)
        values["servers"] = self._call_keys.spelt(call_keys, _server_key)
        values["phase_ns"] = _lists(_offsets(phase_counts), lengths)
        return {f"call_{name}": _lists(offsets, each) for name, each in values.items()}


_call_traits: Final = attrgetter(*CALL_TRAITS)
_call_numbers: Final = attrgetter(*CALL_NUMBERS)


def _changed_signals(stages: list[StageSummary]) -> list[Signals | None]:
    """None stands for the same as the stage before."""
    changed: list[Signals | None] = []
    before = None
    for stage in stages:
        changed.append(None if stage.signals == before else stage.signals)
        before = stage.signals
    return changed


def _call_key(described: tuple[tuple[Any, ...], tuple[str, ...]]) -> bytes:
    traits, phases = described
    return _json(dict(zip(CALL_TRAITS, traits, strict=True), phases=phases))


def _server_key(described: tuple[tuple[Any, ...], tuple[str, ...]]) -> str:
    traits = dict(zip(CALL_TRAITS, described[0], strict=True))
    return ModelCall(start_offset_ns=0, duration_ns=0, **traits).server_key


def _key_text(key: tuple[Any, ...]) -> bytes:
    return _json([*key])


def _last_name(key: tuple[tuple[str, ...], str]) -> str:
    return key[0][-1] if key[0] else ""


def _json(value: object) -> bytes:
    return orjson.dumps(value)


def _known(number: int | None) -> int:
    return _UNKNOWN if number is None else number


def _nullable(numbers: Any) -> Any:
    return pa.array(numbers, mask=numbers == _UNKNOWN)


def _packed(numbers: list[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _unpacked(packed: list[bytes], width: int) -> tuple[Any, list[Any]]:
    """Where each request's items start, and a column for each of an item's `width` numbers."""
    counts = np.array([len(piece) for piece in packed]) // (8 * width)
    return _offsets(counts), list(np.frombuffer(b"".join(packed), np.int64).reshape(-1, width).T.copy())


def _offsets(counts: Any) -> Any:
    return pa.array(np.append(0, np.cumsum(counts)), pa.int32())


def _lists(offsets: Any, values: Any) -> Any:
    return pa.ListArray.from_arrays(offsets, values)
