"""How storage holds up at ten million spans: `python -m benchmarks.queries [--quick] [--keep FOLDER]`.

It fills a collector with a million requests, restarts it, and times answers over HTTP. With `--keep` the data
stays in FOLDER, and a later run skips the filling.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.filling import TEN_MILLION, bytes_a_span, filled
from benchmarks.installed import use_wheel
from benchmarks.senders import Meter
from tests.support.collector import serving

BREAKDOWNS = {
    "all requests": {},
    "the tail": {"cohort": "tail"},
    "time to first token": {"clock": "ttft"},
    "one region": {"where": "cloud.region=eu-west"},
}


def timed(collector, paths, **parameters):
    seconds = []
    with Meter(collector.process.pid) as meter:
        for path in paths:
            began = time.perf_counter()
            collector.get_text(path, **parameters)
            seconds.append(time.perf_counter() - began)
    median, slowest, cpu = (1000 * s for s in (statistics.median(seconds), max(seconds), meter.cpu_seconds))
    return f"{median:.0f} ms (slowest {slowest:.0f}; CPU {cpu / len(seconds):.0f})"


def report(folder, spans):
    steps = filled(folder, spans)
    rows = []
    began = time.monotonic()
    with serving(folder) as collector:
        rows.append(("Start-up", f"{time.monotonic() - began:.1f} s", "3 s"))
        status = collector.get("/api/v1/status")
        for label, parameters in BREAKDOWNS.items():
            figure = timed(collector, ["/api/v1/breakdown"] * 9, since="all", pipeline="chat", **parameters)
            rows.append((f"Breakdown of {label}", figure, "300 ms"))
        listed = [collector.get("/api/v1/traces", since="all", max_ms=ms) for ms in range(700, 2200, 300)]
        paths = [f"/api/v1/traces/{trace['trace_id']}" for page in listed for trace in page["traces"]]
        rows.append(("One trace", timed(collector, random.Random(0).sample(paths, 50)), "50 ms"))
    costs = ", ".join(f"{cpu_seconds / count * 1e6:.0f}" for count, cpu_seconds, _ in steps)
    rows += [
        ("CPU µs a span, in each tenth of the filling", costs, "flat"),
        ("Peak MB, in each tenth", ", ".join(f"{peak:,.0f}" for *_, peak in steps), "flat, under 1,500"),
        ("Bytes a span on disk", f"{sum(bytes_a_span(collector.data_dir).values()):.1f}", "80"),
    ]
    print(f"| {status['spans']:,} spans, {status['requests']:,} requests | Median | Target |\n|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a twentieth of the spans")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    use_wheel()
    with tempfile.TemporaryDirectory() as scratch:
        report(arguments.keep or Path(scratch), TEN_MILLION // (20 if arguments.quick else 1))


if __name__ == "__main__":
    main()
