"""The logic behind the review pages and the API: classes, corrections, audits and statistics."""
