"""What experience is: the spec of a run, columns, chunks and estimators."""
