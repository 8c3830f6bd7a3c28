"""Reference learners, one file each, written against the public names only."""
