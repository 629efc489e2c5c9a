"""Time all that people wait for in one `bfal up`, in a browser, over HTTP and in commands.

    python -m benchmarks.waits DIRECTORY [--results FILE] [FLAGS OF BFAL UP]

DIRECTORY has a subdirectory for each class, from which a simulated annotator answers.
`benchmarks.folders` makes one. Progress goes to standard error, and Markdown tables to standard
output. Runs with the same --results file become the columns of the same tables.
"""

import argparse
import os
import shutil
import signal
import subprocess
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks import review
from benchmarks.keypress import PAGES_PER_ROUND, time_keys
from benchmarks.rig import (
    LONG_TIMEOUT_SECONDS,
    RemoteApi,
    answer_by_api,
    get_true_classes,
    is_embedded,
    open_browser,
)
from benchmarks.timings import REPEAT_COUNT, Timings
from tests.e2e.helpers import BFAL_COMMAND, wait_until
from tests.e2e.up_process import UpProcess

PREDICTED_IMAGE_COUNT = 10
SECONDS_PER_ROUND = 30  # of key presses, roughly


def wait_for_labels(up):
    """Wait until every image has its features and a label."""
    api = RemoteApi(up)
    wait_until("the embedding", lambda: is_embedded(up), LONG_TIMEOUT_SECONDS)
    image_count = api.request_json("GET", "status")["embedded"]

    def is_labelled():
        return sum(each["size"] for each in api.request_json("GET", "classes")) >= image_count

    wait_until("the labels", is_labelled, LONG_TIMEOUT_SECONDS)


def time_commands(timings, up, image_directory, has_bulk_exports):
    scratch = up.data_dir.parent
    (scratch / "new").mkdir()
    for index, file in enumerate(islice(image_directory.glob("*/*"), PREDICTED_IMAGE_COUNT)):
        shutil.copyfile(file, scratch / "new" / f"{index}{file.suffix}")
    run_command = partial(
        subprocess.run,
        cwd=scratch,
        env=os.environ | {"BFAL_DATA_DIR": str(up.data_dir)},
        check=True,
        capture_output=True,
        text=True,
    )

    def time_command(arguments, count=1):
        command = [*BFAL_COMMAND, *arguments.split()]
        timings.measure_action("Command", f"`bfal {arguments}`", run_command, command, count=count)

    time_command("--help", REPEAT_COUNT)
    time_command("status", REPEAT_COUNT)
    time_command("export -o labels.csv")
    time_command("export --split 80/10/10 -o split.csv")
    time_command("export -o report.html")
    time_command("export --format model -o model")
    time_command("predict model new")
    time_command("backup backup.zip")
    if has_bulk_exports:
        time_command("export --format folders -o set")
        time_command("export --to-label-studio --extend-template")


def time_keys_during_embedding(timings, data_dir, up_arguments):
    """Time one round of key presses in a new project, since they would delay a timed start."""
    with UpProcess(data_dir, *up_arguments) as up, open_browser(up) as page:
        with_bfal, without = time_keys(up, page, get_true_classes(up), 1)
        if not is_embedded(up):
            timings.record_seconds("Key press", "During embedding", with_bfal)
            timings.record_seconds("Key press", "With no backend, right after that", without)


def time_project(timings, scratch, args, up_flags):
    up_arguments = [args.directory.resolve(), *up_flags]
    started_at = time.perf_counter()
    with UpProcess(scratch / "data", *up_arguments) as up:
        record_start = partial(timings.record_seconds, "`bfal up`")
        first_pair_at = time.perf_counter()
        record_start("First start, to the first pair", first_pair_at - started_at)
        wait_for_labels(up)
        record_start("First start, to all labels", time.perf_counter() - started_at)
        embedding_seconds = time.perf_counter() - first_pair_at
        api = RemoteApi(up)
        truth = get_true_classes(up)
        add_answer = partial(answer_by_api, up, truth)
        for _ in range(args.answers):
            add_answer()
        with open_browser(up) as page:
            if args.rounds:
                with_bfal, without = time_keys(up, page, truth, args.rounds)
                timings.record_seconds("Key press", "With bfal", with_bfal)
                timings.record_seconds("Key press", "With no backend", without)
            review.time_pages(timings, api, page)
        review.time_reads(timings, api, add_answer, next(args.directory.glob("*/*")))
        review.time_edits(timings, api)
        time_commands(timings, up, args.directory, args.bulk_exports)
        up.stop(signal.SIGINT)
        started_at = time.perf_counter()
        up.start()
        wait_for_labels(up)
        record_start("Later start, to all labels", time.perf_counter() - started_at)
    if args.rounds and embedding_seconds > SECONDS_PER_ROUND:
        time_keys_during_embedding(timings, scratch / "new-data", up_arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--results", type=Path, help="a JSON file to add this run's column to")
    parser.add_argument("--column", help="its heading, or else the directory's name")
    parser.add_argument("--checkout", type=Path, help="time the bfal there, to compare versions")
    parser.add_argument("--answers", type=int, default=40, help="before anything else is timed")
    parser.add_argument("--rounds", type=int, default=2, help=f"of {PAGES_PER_ROUND} key presses")
    parser.add_argument(
        "--no-bulk-exports",
        dest="bulk_exports",
        action="store_false",
        help="skip the export as folders, and writing predictions",
    )
    args, up_flags = parser.parse_known_args()
    os.environ["PYTHONPATH"] = str((args.checkout or Path(__file__).parents[1]).resolve())
    timings = Timings(args.column or args.directory.name, args.results)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            time_project(timings, Path(scratch), args, up_flags)
    finally:
        print(timings.format_tables())


if __name__ == "__main__":
    main()
