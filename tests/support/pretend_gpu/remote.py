"""The pretend GPU of executors in other processes. A test talks to it through the files of one folder."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.pretend_gpu.state import PretendGPU, Variant, Wait

VARIABLE = "PRETEND_GPU"
SITE = Path(__file__).parent / "site"
LOG = "log"
HOLD = "hold"
COUNTING = "counting"
NEXT_WAIT = "next_wait"
FAIL = "fail"
FAILURE = "CUDA error: an illegal memory access was encountered"


class RemoteGPU:
    """The test's side. Pass `environment` to `lorakeet serve` or to `lorakeet executor`."""

    def __init__(self, folder, counting=False, **options):
        self._folder = folder
        folder.mkdir(exist_ok=True)
        if counting:
            (folder / COUNTING).touch()
        self.forget()
        self.environment = os.environ | {
            VARIABLE: json.dumps({"folder": str(folder), **options}),
            "PYTHONPATH": os.pathsep.join([str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])]),
            "TRITON_INTERPRET": "1",
        }
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)

    @property
    def waits(self):
        return [Wait(*entry) for entry in self._read("waits")]

    @property
    def variants(self):
        return [Variant(*entry) for entry in self._read("variants")]

    @property
    def captures(self):
        return self._read("captures")

    def forget(self):
        (self._folder / LOG).write_text("")

    def stop_counting(self):
        (self._folder / COUNTING).unlink()

    @contextmanager
    def hold(self):
        """Holds back every side stream."""
        (self._folder / HOLD).touch()
        try:
            yield
        finally:
            (self._folder / HOLD).unlink()

    def delay_next_wait(self, seconds):
        self._order(str(seconds))

    def fail_next_wait(self):
        self._order(FAIL)

    def _order(self, text):
        draft = self._folder / "draft"
        draft.write_text(text)
        draft.rename(self._folder / NEXT_WAIT)

    def _read(self, wanted):
        lines = (self._folder / LOG).read_text().splitlines()
        return [entry for log, entry in map(json.loads, lines) if log == wanted]


class ControlledGPU(PretendGPU):
    """The executor's side."""

    def __init__(self, folder, **options):
        self._folder = Path(folder)
        super().__init__(counting=True, **options)
        self.before_wait = self._obey

    @property
    def counting(self):
        self._counting = self._counting and (self._folder / COUNTING).exists()
        return self._counting

    @counting.setter
    def counting(self, counting):
        self._counting = counting

    def note(self, log, entry):
        with (self._folder / LOG).open("a") as file:
            file.write(json.dumps([log, entry]) + "\n")

    def holders(self, stream):
        if stream.is_side and (self._folder / HOLD).exists():
            return ["the test"]
        return []

    def _obey(self, wait):
        taken = self._folder / f"taken by {os.getpid()}"
        try:
            (self._folder / NEXT_WAIT).rename(taken)
        except FileNotFoundError:
            return
        order = taken.read_text()
        if order == FAIL:
            raise RuntimeError(FAILURE)
        time.sleep(float(order))
