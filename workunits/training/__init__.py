"""The trainer, scoring, and the choice of an engine."""
