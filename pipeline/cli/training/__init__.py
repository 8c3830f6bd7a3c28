"""What `pipeline train` and `pipeline play` put around a learner."""
