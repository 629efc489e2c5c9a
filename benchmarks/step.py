"""The time of one step (tell and ask), beside one margin query of scikit-activeml.

    OMP_NUM_THREADS=1 python -m benchmarks.step DATA [POOL...]

Needs scikit-activeml. Its query fits a classifier to 500 labels and scores the pool.
"""

import time

import numpy as np

from benchmarks import pools
from benchmarks.peers import BaselineLearner
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import iter_answered_questions


def time_calls(action, count):
    """Return the milliseconds of each of `count` calls of `action`."""
    timestamps = [time.perf_counter()]
    for _ in range(count):
        action()
        timestamps.append(time.perf_counter())
    return 1000 * np.diff(timestamps)


def time_steps(pool, count):
    questions = iter_answered_questions(pool.create_learner(), YesNoAnnotator(pool.truth))
    next(questions)
    return time_calls(questions.__next__, count)


def time_margin_queries(pool):
    peer = BaselineLearner(pool)
    peer.known[:500] = pool.truth[:500]
    return time_calls(lambda: peer.query_by_margin(1), 20)


def main():
    args = pools.build_parser(__doc__).parse_args()
    pools.print_headings("Pool", "Step p95, ms", "Longest", "Margin query p95, ms", "Ratio")
    for name, pool in pools.iter_pools(args, pools.TUNED):
        step_times = time_steps(pool, 1000)
        margin_p95 = np.percentile(time_margin_queries(pool), 95)
        p95 = np.percentile(step_times, 95)
        cells = (
            f"{p95:.1f}",
            f"{step_times.max():.0f}",
            f"{margin_p95:.0f}",
            f"{margin_p95 / p95:.0f}x",
        )
        pools.print_row(name, *cells)


if __name__ == "__main__":
    main()
