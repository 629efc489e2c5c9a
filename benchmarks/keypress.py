"""The time from a key press to the next pair on the screen, with bfal and with no backend.

A simulated annotator answers in Chromium, in the Label Studio of `bfal up`. Rounds alternate
between bfal's pair project and a plain project with the same template and the same pairs, during
which bfal is suspended.
"""

import statistics
import time
from contextlib import ExitStack, contextmanager

import psutil

from ml_backend.studio.projects import PROJECT_SETTINGS, make_labeling_url
from tests.e2e.helpers import get_shown_task_id
from tests.e2e.pages import get_true_keys, wait_for_page

PAGES_PER_ROUND = 10
VIEWING_SECONDS = 1.0


def answer_pages(page, studio, project, truth, count):
    """Yield each page's data, and the seconds from its last key until the next page is drawn."""
    page.goto(make_labeling_url(studio.url, project))
    wait_for_page(page)
    for _ in range(count):
        data = studio.get(f"/api/tasks/{get_shown_task_id(page)}/")["data"]
        *marks, last = get_true_keys(data, truth)
        for key in marks:
            page.keyboard.press(key)
        page.wait_for_timeout(1000 * VIEWING_SECONDS)
        started = time.perf_counter()
        page.keyboard.press(last)
        wait_for_page(page)
        yield data, time.perf_counter() - started


@contextmanager
def suspend_bfal(up):
    """Suspend bfal and its embedding processes during the block, but not its Label Studio."""
    bfal = psutil.Process(up.process.pid)
    workers = [
        child
        for child in bfal.children(recursive=True)
        if all(socket.laddr.port != up.studio_port for socket in child.net_connections())
    ]
    with ExitStack() as stack:
        for process in (bfal, *workers):
            process.suspend()
            stack.callback(process.resume)
        yield


def time_keys(up, page, truth, rounds):
    """Return the median seconds with bfal, and with no backend."""
    template = up.studio.get_label_config(up.pair)
    plain = up.studio.create_project(**PROJECT_SETTINGS, title="No backend", label_config=template)
    cache = page.context.new_cdp_session(page)
    with_bfal = []
    without = []
    for number in range(rounds):
        # Otherwise each project would get the other's images from the browser's cache.
        cache.send("Network.clearBrowserCache")
        pairs, seconds = zip(
            *answer_pages(page, up.studio, up.pair, truth, PAGES_PER_ROUND), strict=True
        )
        with_bfal += seconds
        # The last key of a round needs a next pair too.
        up.studio.import_tasks(plain, list(pairs if number else [*pairs, pairs[0]]))
        cache.send("Network.clearBrowserCache")
        with suspend_bfal(up):
            without += [
                duration
                for _, duration in answer_pages(page, up.studio, plain, truth, PAGES_PER_ROUND)
            ]
    return statistics.median(with_bfal), statistics.median(without)
