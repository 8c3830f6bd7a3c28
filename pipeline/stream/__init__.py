"""The learner's end of a run."""
