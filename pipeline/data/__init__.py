"""What experience is: the spec of a run, columns, chunks and estimators."""

# glibc keeps freed memory for reuse, up to twice the largest block under 32 MiB that it has seen
# freed. Until it has seen one, every large message or batch pays for fresh pages.
bytes(31 * 2**20)
