"""Checks and times each kernel's candidate tile sizes, and saves the best under the card's name."""

import multiprocessing
import statistics
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch

from lorakeet.executor.process.tuning_file import card_name, save_sizes
from lorakeet.kernels.gpu.backend import TritonKernels
from lorakeet.kernels.gpu.tuning import Tuning, candidates, describe_sizes
from lorakeet.kernels.reference import ReferenceKernels
from scripts.gpu_check.bench import Bench
from scripts.gpu_check.report import TUNING_FILE, Report
from scripts.gpu_check.workloads import TOLERANCE, Workload, graph_seconds, layers_beyond_cache, workloads, worst_error

LEAST_GAIN = 0.01  # A smaller one may be noise, and the defaults have had the most testing.

_workloads = cache(workloads)  # They keep their packed weights.


def run(bench: Bench, report: Report) -> None:
    for kernel in vars(Tuning()):
        with report.part(f"{kernel}, tuning"):
            right = _check_candidates(bench, report, kernel)
            times = {sizes: _time_candidate(bench, report, kernel, sizes) for sizes in right}
            _save(bench, report, kernel, times)


def choose(times: dict[Any, list[float]], importances: Sequence[int]) -> tuple[Any, float]:
    """Returns the best sizes, and their time as a share of the first one's. Each has a time for every workload."""
    first, first_times = next(iter(times.items()))
    shares = {}
    for sizes, own_times in times.items():
        ratios = [own / usual for own, usual in zip(own_times, first_times, strict=True)]
        shares[sizes] = statistics.fmean(ratios, importances)
    best = min(shares, key=shares.__getitem__)
    if shares[best] > 1 - LEAST_GAIN:
        best = first
    return best, shares[best]


def measure_error(bench: Bench, kernel: str, sizes: Any) -> float:
    """Returns the worst error of some tile sizes in any of their workloads."""
    kernels = _kernels(bench, kernel, sizes)
    reference = ReferenceKernels(bench.device, bench.dtype)
    errors = []
    for workload in _workloads(bench)[kernel]:
        pairs = zip(workload.make_calls(kernels, 1), workload.make_calls(reference, 1), strict=True)
        errors += [worst_error(call(), reference_call()) for call, reference_call in pairs]
    return max(errors)


def _check_candidates(bench: Bench, report: Report, kernel: str) -> list[Any]:
    """Returns those that give right answers. Several processes compile them at once, into Triton's cache on disk."""
    listed = candidates(kernel)[: bench.sizes.most_candidates]
    right = []
    with _workers(min(bench.sizes.workers, len(listed))) as workers:
        errors = {sizes: workers.submit(measure_error, bench, kernel, sizes) for sizes in listed}
        for sizes, error in errors.items():
            name = f"{kernel} {describe_sizes(sizes)} matches the reference"
            with report.part(name):
                is_right = error.result() < TOLERANCE
                report.check(name, is_right, f"relative error {error.result():.2g}", detail=is_right)
                if is_right:
                    right.append(sizes)
    if not right:
        raise RuntimeError("no candidate gives right answers")
    return right


def _workers(count: int) -> Executor:
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    return ProcessPoolExecutor(count, spawn, initializer=torch.set_num_threads, initargs=(2,))


def _time_candidate(bench: Bench, report: Report, kernel: str, sizes: Any) -> list[float]:
    times = []
    for workload in _workloads(bench)[kernel]:
        seconds = _layer_seconds(bench, _kernels(bench, kernel, sizes), workload)
        report.figure(f"{kernel} {describe_sizes(sizes)}, {workload.name}", 1e6 * seconds, "us a layer", detail=True)
        times.append(seconds)
    return times


def _layer_seconds(bench: Bench, kernels: TritonKernels, workload: Workload) -> float:
    layers = layers_beyond_cache(bench, workload.layer_bytes)
    return graph_seconds(bench, kernels, workload.make_calls(kernels, layers)) / layers


def _kernels(bench: Bench, kernel: str, sizes: Any) -> TritonKernels:
    return TritonKernels(bench.device, bench.dtype, Tuning(**{kernel: sizes}))


def _save(bench: Bench, report: Report, kernel: str, times: dict[Any, list[float]]) -> None:
    listed = _workloads(bench)[kernel]
    best, share = choose(times, [workload.importance for workload in listed])
    report.figure(f"{kernel} {describe_sizes(best)}, the choice, over the first candidate's time", share, "")
    for workload, seconds in zip(listed, times[best], strict=True):
        report.figure(f"{kernel} with those sizes, {workload.name}", 1e6 * seconds, "us a layer")

    card = card_name(bench.device)
    if bench.job.rehearsal:
        card = f"a rehearsal on {card}"
    # The results get a file of their own, and get it first, in case the server's is damaged or cannot be written.
    for path in (Path(bench.job.folder, TUNING_FILE), bench.tuning_file):
        save_sizes(path, card, kernel, best)
    report.fact(f"{kernel}, saved in", str(bench.tuning_file))
