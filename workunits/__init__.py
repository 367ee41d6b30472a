"""What hosts and the server agree on."""
