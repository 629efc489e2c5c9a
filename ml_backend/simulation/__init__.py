"""Learners run on labelled data, with a simulated annotator."""
