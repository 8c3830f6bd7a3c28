"""Replay: rows are planned on the host and gathered on the device."""
