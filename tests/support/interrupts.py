import signal
import sys


def interrupt(work, seconds):
    """Repeats `work` until Ctrl-C stops it, `seconds` from now. Python drops one that lands in a finalizer."""
    dropped, hook = [], sys.unraisablehook
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = dropped.append
    try:
        _repeat(work, seconds)
        assert KeyboardInterrupt in [event.exc_type for event in dropped], "Ctrl-C was swallowed"
    except KeyboardInterrupt:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        sys.unraisablehook = hook


def _repeat(work, seconds):
    """A frame of its own, since on Python 3.13.0 a `try` can miss a signal that lands at the end of its loop."""
    signal.setitimer(signal.ITIMER_REAL, 1e-6 + seconds)
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        work()
    work()  # the signal may still be on its way
