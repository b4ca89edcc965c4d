"""Compiles the Triton kernels for NVIDIA's architectures, with no GPU, and prints what the compiler made of each.

python -m tests.kernels.compile_triton --architecture 90 --model llama --kernel 'shrink|expand'
"""

import argparse
import json
from dataclasses import asdict

from tests.kernels.compiled.compiler import Compiler
from tests.kernels.compiled.models import ARCHITECTURES, MODELS
from tests.kernels.compiled.rules import violations


def compile_models(architectures, models, kernel):
    """Yields a report for each variant. With no `models`, an architecture takes those that are meant for it."""
    for architecture in architectures:
        usual_models = [name for name, model in MODELS.items() if architecture in model.architectures]
        for name in models or usual_models:
            compiler = Compiler(architecture, name, MODELS[name].dtype, wanted=kernel)
            MODELS[name].launch_kernels(compiler)
            yield from compiler.reports.values()


def table_row(report):
    return {
        "GPU": f"sm_{report.architecture}",
        "Model": report.model,
        "Kernel": report.kernel,
        "First use": report.use,
        "Warps": report.warps,
        "Registers": report.registers,
        "Spilled": report.spilled,
        "Shared KiB": f"{report.shared / 1024:.1f}",
        "Tensor cores": " ".join(report.tensor_cores),
        "In vectors": f"{report.vector_share():.0%}",
        "Loads, count x bytes": " ".join(f"{count}x{width}" for width, count in report.loads),
        "Breaks": ", ".join(violations(report)),
    }


def print_table(rows):
    """Prints Markdown whose columns line up."""
    widths = {title: max(len(title), *(len(str(row[title])) for row in rows)) for title in rows[0]}
    titles = {title: title for title in widths}
    rules = {title: "-" * width for title, width in widths.items()}
    for row in (titles, rules, *rows):
        print("|", " | ".join(str(row[title]).ljust(width) for title, width in widths.items()), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--architecture", type=int, nargs="+", default=ARCHITECTURES, help="such as 90 for sm_90")
    parser.add_argument("--model", nargs="+", choices=MODELS, help="whose shapes are compiled")
    parser.add_argument("--kernel", default="", help="compile only the kernels whose names match this regex")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each variant")
    options = parser.parse_args()

    reports = list(compile_models(options.architecture, options.model, options.kernel))
    if not reports:
        parser.error(f"these models launch no kernel whose name matches {options.kernel!r}")
    if options.json:
        for report in reports:
            print(json.dumps(asdict(report)))
    else:
        print_table([table_row(report) for report in reports])


if __name__ == "__main__":
    main()
