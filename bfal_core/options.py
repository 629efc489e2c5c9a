"""Options of the papers' strategies."""

from dataclasses import dataclass

from bfal_core.validation import check_choice, check_integer, check_non_negative

KERNELS = ("rbf", "linear", "polynomial", "precomputed")


@dataclass(frozen=True)
class StrategyOptions:
    """Options of every strategy but `voi`, which takes only a precomputed kernel.

    Args:
        kernel: the SVMs' kernel. With "precomputed", the features are the pool's (n, n) kernel
            matrix, and later features are (m, n) kernel values against those first n rows.
        subsample: score only this many random rows for each query.
        switch_after: use plain uncertainty sampling once this many rows have a class.
        random_share: the probability that a query is picked at random.
        misses: "no" answers after which a query opens a new class. None requires a no from
            every class, and disables merge questions.
    """

    kernel: str = "rbf"
    subsample: int | None = None
    switch_after: int | None = None
    random_share: float = 0.0
    misses: int | None = 5

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, dict.fromkeys(KERNELS))
        for name in ("subsample", "switch_after", "misses"):
            if (value := getattr(self, name)) is not None and not check_integer(name, value):
                raise ValueError(f"{name} must be 1 or more, got 0")
        if check_non_negative("random_share", self.random_share) > 1:
            raise ValueError(f"random_share must be from 0 to 1, got {self.random_share!r}")


def check_options(options: StrategyOptions | None, strategy: str) -> StrategyOptions:
    """Return `options` or the defaults. Raise ValueError if `strategy` would ignore them."""
    if not isinstance(options, StrategyOptions | None):
        raise ValueError(f"options must be StrategyOptions, got {options!r}")
    voi_options = (None, StrategyOptions(), StrategyOptions("precomputed"))
    if strategy == "voi" and options not in voi_options:
        raise ValueError(
            "kernel, subsample, switch_after, random_share and misses are options of the other "
            "strategies, not of voi"
        )
    return options or StrategyOptions()
