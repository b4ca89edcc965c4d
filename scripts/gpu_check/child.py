"""A stage's own process. The arguments are the stage's function, as module:name, and its `Job` as JSON."""

import faulthandler
import logging
import os
import pkgutil
import platform
import signal
import sys
import threading

from scripts.gpu_check.packages import installed_version
from scripts.gpu_check.report import Job, Report
from scripts.gpu_check.supervise import STACK_SIGNAL

NO_GPU_STATUS = 77
RECORDED_PACKAGES = ("torch", "triton", "transformers", "peft", "numpy", "pydantic", "grpcio", "protobuf")


def main(function: str, job: Job) -> int:
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    threading.Thread(target=_end_group_with_parent, daemon=True).start()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("lorakeet").setLevel(logging.INFO)

    import torch

    from scripts.gpu_check.bench import Bench

    if torch.cuda.is_available():
        card = torch.cuda.get_device_name()
    elif job.rehearsal:
        card = "no GPU"
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        return NO_GPU_STATUS
    if not job.rehearsal:
        os.environ.pop("TRITON_INTERPRET", None)  # Its times would pass for the card's.

    report = Report(job, card)
    versions = [f"Python {platform.python_version()}", f"CUDA {torch.version.cuda}"]
    versions += [f"{name} {installed_version(name)}" for name in RECORDED_PACKAGES]
    report.fact("card", card, detail=True)
    report.fact("versions", ", ".join(versions), detail=True)
    with report.part("ran to its end"):
        run_stage = pkgutil.resolve_name(function)
        run_stage(Bench.for_job(job), report)
    return int(report.failed)


def _end_group_with_parent() -> None:
    """The input closes even if the parent is killed, which must not leave the GPU busy."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    status = main(sys.argv[1], Job.from_json(sys.argv[2]))
    sys.stdout.flush()
    os._exit(status)  # After a fault on the device, torch's own clean-up may hang.
