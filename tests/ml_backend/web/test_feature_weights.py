"""What the status says that the classes depend on."""

from ml_backend.web.api.status import FeatureWeight, rank_feature_blocks

BLOCKS = [(1, "texture"), (3, "shape")]


def test_fitted_weights_are_listed_highest_first():
    expected = [FeatureWeight("shape", 0.6), FeatureWeight("texture", 0.4)]
    assert rank_feature_blocks(BLOCKS, [0.4, 0.6]) == expected


def test_prior_weights_and_weights_of_other_blocks_are_not_listed():
    assert rank_feature_blocks(BLOCKS, [0.25, 0.75]) == rank_feature_blocks(BLOCKS, [1.0]) == []
