"""Exceptions that have arisen where raising would abort the process, and wait for a safe place."""

import threading

errors: dict[int, BaseException] = {}  # by thread


def raise_any() -> None:
    if error := errors.pop(threading.get_ident(), None):
        raise error from error.__cause__
