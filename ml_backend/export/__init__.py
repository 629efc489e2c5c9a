"""Export labels as tables, Label Studio tasks, data sets, predictions and a model."""
