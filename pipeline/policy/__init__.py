"""Running users' code: calling a policy, loading a version, enriching a chunk."""
