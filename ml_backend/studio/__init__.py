"""Label Studio's API, the format of pair tasks, and the pair project's set-up."""
