"""What hosts and the server agree on."""

VERSION = "0.2.0"
