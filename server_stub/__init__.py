"""The project server."""
