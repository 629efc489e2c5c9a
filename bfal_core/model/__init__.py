"""The probability models of the default strategy. `model.Model` keeps them in step with the log.

prior, posterior: a Gaussian process for each class, on inducing points
block_weights, metric: the distance that its kernel uses
calibrator: a softmax from the process's scores to class probabilities
annotators, label_noise: the error rates of people and of imported labels
group_evidence: rows that are probably of one class, such as a track
probes, accuracy: the measured bias of those probabilities, and the accuracy estimate
"""
