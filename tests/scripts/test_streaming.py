import re

from click.testing import CliRunner

from scripts.bench import streaming
from tests.support import tiny


def test_a_short_run_streams_text_and_starts_new_calls(tmp_path):
    tiny.make_tokenizer().save_pretrained(tmp_path)
    flags = ["--tokenizer", str(tmp_path), "--streams", "4", "--adapters", "2", "--tokens", "8", "--seconds", "2"]
    done = CliRunner().invoke(streaming.main, flags, catch_exceptions=False)
    figures = dict(re.findall(r"^(.+): ([\d,.]+)$", done.output, re.MULTILINE))
    for name in ("Tokens for each second of the scheduler's time", "Characters a second", "Calls a second"):
        assert float(figures[name].replace(",", "")) > 0
    assert "p99" in done.output
