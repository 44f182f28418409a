import os
import signal
import traceback


def holds_in_a_fork(check):
    """Whether `check()` is true in a forked child. One that hangs is stopped, and counts as false."""
    child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        status = 0 if check() else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
