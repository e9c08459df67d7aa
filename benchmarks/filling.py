"""A data directory full of the workload: `python -m benchmarks.filling FOLDER [--spans N]`.

It is filled through a real collector and kept, so that benchmarks can share it: `filled(folder)` returns at
once when it is there, and `tests.support.collector.serving(folder)` serves it. Its requests lie in the twelve
hours before it was made, so ask for `since=all`.
"""

import argparse
import json
import time
from contextlib import closing
from pathlib import Path

from benchmarks import workload
from benchmarks.installed import use_wheel
from benchmarks.senders import Meter, send
from stagewatch_collector.storage.settings import StorageSettings
from stagewatch_collector.storage.store import Store
from tests.support.collector import serving

TEN_MILLION = 10_000_000
_STEPS = 10
_SECONDS_COVERED = 12 * 3600


def filled(folder, spans=TEN_MILLION):
    """The spans, CPU-seconds and peak megabytes of each tenth of the filling."""
    folder = Path(folder)
    record = folder / "filling.json"
    if record.exists():
        return json.loads(record.read_text())
    if (folder / "data").exists():
        raise SystemExit(f"{folder} holds data but no finished filling: remove it, or give another folder")
    rounds = -(-spans // (_STEPS * workload.SPANS_IN_ROUND))
    rate = spans / workload.SPANS_IN_REQUEST / _SECONDS_COVERED
    load, steps = workload.senders(time.time_ns() - int(1.1 * _SECONDS_COVERED) * 10**9, rate), []
    with serving(folder) as collector:
        for _ in range(_STEPS):
            with Meter(collector.process.pid) as meter:
                send(collector.url, load, rounds)
                wait_attributed(collector)
                meter.wait_until_quiet()
            steps.append([rounds * workload.SPANS_IN_ROUND, meter.cpu_seconds, meter.peak_mb])
    record.write_text(json.dumps(steps))
    return steps


def wait_attributed(collector):
    """By its metrics, since its status also counts every span, which would add to the cost."""
    while "stagewatch_attribution_pending 0.0" not in (metrics := collector.get_text("/metrics")):
        time.sleep(0.25)
    assert "stagewatch_attribution_failures_total 0.0" in metrics, "a trace that is given up on costs little"


def bytes_a_span(data_dir):
    """For each table that holds a byte a span or nearly, indexes included."""
    with closing(Store.open(StorageSettings(data_dir=data_dir))) as store:
        [(spans,)] = store.database.query("SELECT count() FROM spans")
        sizes = store.database.query(
            "SELECT table, sum(bytes_on_disk) AS size FROM system.parts "
            "WHERE active AND database = currentDatabase() GROUP BY table ORDER BY size DESC"
        )
    return {table: size / spans for table, size in sizes if size / spans > 0.05}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--spans", type=int, default=TEN_MILLION)
    arguments = parser.parse_args()
    use_wheel()
    print(filled(arguments.folder, arguments.spans))
