"""Adapters that give every kind of environment the same batched interface."""
