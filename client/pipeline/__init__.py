"""The child process that trains units, and the daemon's handle on it."""
