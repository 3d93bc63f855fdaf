import os
from contextlib import contextmanager


@contextmanager
def lowered(name, most):
    """One of the limits that `ulimit` sets."""
    import resource  # which Windows lacks

    limit = getattr(resource, name)
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit, before)


def file_size_limit(nbytes):
    """Stand in for a full disk. Python ignores SIGXFSZ, so a longer write fails with an OSError."""
    return lowered("RLIMIT_FSIZE", nbytes)


def open_files(folder):
    """The sizes on disk of this process's files in that folder, named or not."""
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    found = (os.stat(link) for link in links if os.path.realpath(link).startswith(str(folder)))
    return list({status.st_ino: 512 * status.st_blocks for status in found}.values())
