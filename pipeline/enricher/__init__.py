"""The enricher: adds columns to chunks on their way to the learner."""
