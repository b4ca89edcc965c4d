"""scripts/load_test.py, against a real server."""

import json

from click.testing import CliRunner

from scripts import load_test


def run(server, tmp_path, *flags):
    arguments = ["--server", server.address, "--json", tmp_path / "report.json", "--seed", 1, *flags]
    done = CliRunner().invoke(load_test.main, [str(argument) for argument in arguments])
    assert done.exit_code == 0, done.output
    return json.loads((tmp_path / "report.json").read_text())


def test_a_closed_loop_with_zipf_adapters_and_errors(server, tmp_path):
    flags = "--adapters", "r4,base,missing", "--zipf", 1.5, "--prompt-tokens", "4:40", "--output-tokens", 5
    report = run(server, tmp_path, "--requests", 60, *flags, "--plot", tmp_path / "plot.png")
    counts = {name: row["requests"] for name, row in report["by_adapter"].items()}
    assert counts["r4"] > counts["base"] > 0
    assert report["overall"]["errors"] == {"NOT_FOUND": counts["missing"]}
    assert report["overall"]["output_tokens"] == 5 * (60 - counts["missing"])
    assert 0 < report["overall"]["first_token_ms"]["p50"] <= report["overall"]["first_token_ms"]["p99"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_poisson_arrivals(server, tmp_path):
    report = run(
        server, tmp_path, "--requests", 20, "--rate", 200, "--adapters", "all", "--output-tokens", "lognormal:4:0.5"
    )
    assert report["overall"]["requests"] == 20
    assert report["overall"]["errors"] == {}


def test_a_trace(server, tmp_path):
    lines = [
        {"at": 0, "prompt": "fox", "output_tokens": 3},
        {"at": 0.1, "prompt_tokens": 9, "output_tokens": 4, "adapter": "qv"},
    ]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\r\n".join(json.dumps(line) for line in lines), "utf-8-sig")
    report = run(server, tmp_path, "--trace", trace)
    assert {name: row["output_tokens"] for name, row in report["by_adapter"].items()} == {"base": 3, "qv": 4}
    trace.write_text('{"output_tokens": 3}\n{"tokens": 1}')
    refused = CliRunner().invoke(load_test.main, ["--server", server.address, "--trace", str(trace)])
    assert "line 2" in refused.output
