"""The report: one HTML file about the data set, with no script and no link to a server."""
