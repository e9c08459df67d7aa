"""How soon each page can be used, in Chromium: `python -m benchmarks.pages [--quick] [--folder F]`.

A page is usable once its answer and its main figure are drawn and its controls work. It is complete once
every later part and chart is drawn too. Each figure is the median of several loads, the first one included;
the browser keeps its cache, as a person's does. The collector and the browser share this machine.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from benchmarks import workload
from benchmarks.filling import TEN_MILLION, filled, wait_attributed
from benchmarks.installed import use_wheel
from stagewatch_collector.cli.connection import Client
from stagewatch_collector.ingest.signals import METRICS
from tests.dashboards import traffic
from tests.support.collector import serving

TARGET_S = 1.0
BUDGETS = f"""
[pipelines.{workload.PIPELINE}]
ttft = {{ p95 = "600ms" }}
total = {{ p50 = "1.5s", p95 = "2s" }}
"""
_HOUR_NS = 3600 * 10**9
_WATCH = """
const drawn = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
window.timings = new Promise((done) => addEventListener("DOMContentLoaded", async () => {
  await drawn();
  const usable = performance.now();
  while (document.querySelector("[aria-busy=true]")) await new Promise((again) => setTimeout(again, 20));
  await drawn();
  done([usable / 1000, performance.now() / 1000]);
}));
"""


def prepare(collector, hours_sampled):
    """Add an agent's samples and a large trace, and return the pages to load."""
    newest = collector.get("/api/v1/traces", since="all", sort="newest", limit=1)["traces"][0]
    slow = collector.get("/api/v1/traces", since="all", sort="slowest", limit=1)["traces"][0]["trace_id"]
    end_ns = int(datetime.fromisoformat(newest["start"]).timestamp() * 1e9)
    for hour in range(1, hours_sampled + 1):
        Client(collector.url).export(METRICS, traffic.samples(end_ns - hour * _HOUR_NS, 3600))
    collector.send(large := traffic.huge(end_ns))
    wait_attributed(collector)
    chat = f"since=all&pipeline={workload.PIPELINE}"
    return {
        "Overview": "/?since=all",
        # Ahead of the pipeline's page, which would read the requests that it replays.
        "What-if": f"/whatif?{chat}&stage=retrieve&scale=0.5",
        "Pipeline": f"/pipelines?{chat}",
        "Pipeline, filtered, first token": f"/pipelines?{chat}&clock=ttft&where=cloud.region=eu-west",
        "Compare": f"/compare?{chat}",
        "One request beside the typical": f"/compare/{slow}?{chat}",
        "Traces": "/traces?since=all",
        "Traces, filtered, slowest first": "/traces?since=all&sort=slowest&where=tenant=tenant-07",
        "Trace": f"/traces/{slow}?{chat}",
        "Trace of 5,000 spans": f"/traces/{large[0].trace_id}?since=all",
        "Models": f"/models?{chat}",
        "GPUs and servers": f"/gpus?{chat}",
    }


def load(page, collector, path):
    """Seconds until it is usable, and until it is complete."""
    reply = page.goto(collector.url + path, wait_until="domcontentloaded", timeout=120_000)
    usable, complete = page.evaluate("timings")
    assert reply.ok and not page.get_by_role("alert").count(), f"{path} failed"
    return usable, complete


def cpu_seconds(collector, path):
    """What the collector spends on the page without its later parts. A busy machine changes it little."""
    process = psutil.Process(collector.process.pid)
    before = sum(process.cpu_times()[:2])
    collector.get_text(path)
    return sum(process.cpu_times()[:2]) - before


def measure(collector, pages, loads):
    print("| Page | Usable | First time | Target | Complete | Collector's CPU |\n|---|--:|--:|--:|--:|--:|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.add_init_script(_WATCH)
        page.goto(f"{collector.url}/healthz")  # starts the browser's own processes
        for name, path in pages.items():
            runs = [load(page, collector, path) for _ in range(loads)]
            usable, complete = map(statistics.median, zip(*runs, strict=True))
            cpu = cpu_seconds(collector, path)
            target = f"{TARGET_S:g} s" + ("" if usable <= TARGET_S else ", missed")
            print(f"| {name} | {usable:.2f} s | {runs[0][0]:.2f} s | {target} ", end="")
            print(f"| {complete:.2f} s | {cpu:.2f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="200,000 spans, and fewer loads")
    parser.add_argument("--folder", type=Path, help="one that `benchmarks.filling` has filled; it is copied")
    arguments = parser.parse_args()
    use_wheel()
    with tempfile.TemporaryDirectory(prefix="stagewatch-pages-") as scratch:
        folder = Path(scratch, "collector")
        steps = filled(arguments.folder or folder, 200_000 if arguments.quick else TEN_MILLION)
        if arguments.folder:
            shutil.copytree(arguments.folder, folder, symlinks=True)
        (folder / "budgets.toml").write_text(BUDGETS)
        with serving(folder, "--budgets", folder / "budgets.toml") as collector:
            pages = prepare(collector, 1 if arguments.quick else 12)
            time.sleep(5)  # merges follow the inserts
            spans, load_average = sum(step[0] for step in steps), psutil.getloadavg()[0]
            print(f"{spans:,} spans, {psutil.cpu_count()} cores, load average {load_average:.1f}\n")
            measure(collector, pages, 2 if arguments.quick else 5)


if __name__ == "__main__":
    main()
