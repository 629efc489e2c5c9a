"""Find the classes that overlap enough for a merge question."""

import numpy as np

from bfal_core.baselines.svm.one_vs_one import OneVsOneSvm

MIN_LINKAGE = 0.5


def find_overlapping_classes(svm: OneVsOneSvm) -> list[tuple[int, int, float]]:
    """Return (class index, class index, min-max cut linkage) above MIN_LINKAGE, highest first.

    With s the kernel summed over two classes, the paper has s(a, b) / (s(a, a) s(b, b)). That falls
    with the classes' sizes, and hardly passes 0.5 unless both have one member. The root of its
    denominator gives the same value for those, and does not depend on size.
    """
    sums = np.add.reduceat(np.add.reduceat(svm.gram, svm.starts), svm.starts, axis=1)
    norms = np.sqrt(np.maximum(sums.diagonal(), 1e-12))
    linkage = np.minimum(sums / np.outer(norms, norms), 1)
    pairs = zip(*np.nonzero(np.triu(linkage > MIN_LINKAGE, 1)), strict=True)
    return sorted(((int(a), int(b), float(linkage[a, b])) for a, b in pairs), key=lambda p: -p[2])
