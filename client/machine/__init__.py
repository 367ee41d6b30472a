"""What the daemon can find out about the host. Whatever is specific to a platform is in here."""
