"""The CPU time of the map and the report, in the server and in a browser without a GPU.

    python -m benchmarks.pool_map [--images N] [--classes K] [--screenshot FILE]

The pool has synthetic features and no image files, so the report has no examples.
"""

import argparse
import logging
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from benchmarks.rig import LONG_TIMEOUT_SECONDS
from tests.e2e.helpers import LAPTOP_VIEWPORT, launch_chromium, wait_until
from tests.offline import fill_log, fill_pool, serve_offline

DIMENSIONS = 384
FRAME_COUNT = 60
NEXT_FRAME_SCRIPT = "new Promise(requestAnimationFrame)"
PAN_SCRIPT = """async (count) => {
    for (let frame = 0; frame < count; frame++) {
        const key = frame % 2 ? "ArrowLeft" : "ArrowRight";
        document.querySelector("#map").dispatchEvent(new KeyboardEvent("keydown", { key }));
        await new Promise(requestAnimationFrame);
    }
}"""


def make_project(directory, images, classes):
    """Write a project in which task t has class (t - 1) % classes."""
    random = np.random.default_rng(0)
    centres = random.standard_normal((classes, DIMENSIONS), np.float32)

    def make_vector(task):
        return centres[(task - 1) % classes] + random.standard_normal(DIMENSIONS, np.float32)

    fill_pool(
        directory, (f"/data/local-files/?d=photos/{n}.jpg" for n in range(images)), make_vector
    )
    answers = [(task + classes, task, "yes") for task in range(1, classes + 1)]
    fill_log(directory, {i: i for i in range(1, classes + 1)}, answers)


def get_cpu_seconds():
    """Return the CPU time of the server, of its workers that have ended, and of the browser."""
    process = psutil.Process()
    browsers = [child for child in process.children(recursive=True) if "chrom" in child.name()]
    browser_seconds = sum(sum(child.cpu_times()[:2]) for child in browsers)
    return time.process_time(), sum(process.cpu_times()[2:4]), browser_seconds


@contextmanager
def print_cpu_time(title, count=1):
    before = get_cpu_seconds()
    yield
    parts = zip(("server", "worker", "browser"), before, get_cpu_seconds(), strict=True)
    times = (f"{name} {1000 * (end - start) / count:,.0f} ms" for name, start, end in parts)
    print(f"{title}: {', '.join(times)}", flush=True)


def time_browser(api, screenshot):
    with sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page(viewport=LAPTOP_VIEWPORT)
        page.set_default_timeout(1000 * LONG_TIMEOUT_SECONDS)
        page.goto(f"{api.pages}history#token={api.token}")
        link = page.get_by_role("link", name="Map")
        link.wait_for()
        with print_cpu_time("Open the page"):
            link.click()
            page.locator("#legend button").first.wait_for()
            page.evaluate(NEXT_FRAME_SCRIPT)
        page.locator("#color-by [value^=column]").first.wait_for(state="attached")
        if screenshot:
            page.screenshot(path=screenshot)
        with print_cpu_time("Pan, per frame", FRAME_COUNT):
            page.evaluate(PAN_SCRIPT, FRAME_COUNT)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--screenshot", type=Path)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        make_project(Path(directory), args.images, args.classes)
        with serve_offline(Path(directory)) as api:
            wait_until("classes", lambda: api.get("classes").json(), LONG_TIMEOUT_SECONDS)
            with print_cpu_time("The first, provisional layout"):
                api.get("map?wait=false").raise_for_status()
            with print_cpu_time("The final layout"):
                api.get("map").raise_for_status()
            time_browser(api, args.screenshot)
            with print_cpu_time("The report"):
                report = api.get("export/report")
                report.raise_for_status()
            print(f"The report has {len(report.content):,} bytes")


if __name__ == "__main__":
    main()
