import time


def until(condition, seconds=30, what=None):
    """Poll `condition()` until it is true, and return its value. Raises TimeoutError."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > end:
            place = condition.__code__
            raise TimeoutError(
                f"Waited {seconds} s for {what or f'{place.co_filename}:{place.co_firstlineno}'}"
            )
        time.sleep(0.02)
    return value
