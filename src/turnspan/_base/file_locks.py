"""Advisory locks between processes. The system drops one when its file is closed or its process dies.

Windows and some network file systems have none.
"""


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file without waiting. False if there are no locks, `BlockingIOError` if it is taken."""
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))
    except BlockingIOError:
        raise
    except (ImportError, OSError):
        return False
    return True
