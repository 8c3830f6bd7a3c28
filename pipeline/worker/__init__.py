"""The worker: steps environments under a policy and answers each ticket with a chunk."""
