from contextlib import contextmanager


@contextmanager
def file_size_limit(nbytes):
    """Stand in for a full disk. Python ignores SIGXFSZ, so a longer write fails with an OSError."""
    import resource  # which Windows lacks

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
