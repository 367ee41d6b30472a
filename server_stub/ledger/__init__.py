"""The server's transactions. Each function runs inside its caller's session."""
