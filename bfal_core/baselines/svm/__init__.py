"""The model of the papers' strategies: one SVM for each pair of classes."""
