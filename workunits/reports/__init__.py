"""A sweep's results as tables, charts and a page, for `results` and the server's pages alike."""
