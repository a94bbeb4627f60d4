"""Calling functions in a fresh Python process, whose memory and crashes stay its own.

`multiprocessing` would run the caller's main script again, and hides how a worker died.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
from contextlib import suppress
from typing import Any

from pipeline.core.errors import LookonceError


class HelperDiedError(LookonceError):
    def __init__(self, status: int) -> None:
        super().__init__(f"A helper process ended with status {status}. Check the free memory.")
        self.status = status


class Helper:
    def __enter__(self) -> "Helper":
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        return self

    def call(self, function: str, *arguments: object) -> Any:
        """Call `module:function` there. What it returns or raises comes back."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((function, arguments), self._process.stdin)
            self._process.stdin.flush()
            failed, result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise HelperDiedError(self._process.wait()) from None
        if failed:
            raise result
        return result

    def __exit__(self, *_error: object) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the answers
    with suppress(EOFError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = False, pkgutil.resolve_name(function)(*arguments)
            except Exception as error:
                answer = True, error
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
