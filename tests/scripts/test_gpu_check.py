from scripts import gpu_check


def test_the_benchmark_runs_on_a_tiny_shape(tmp_path):
    shape = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
    figures = gpu_check.benchmark(tmp_path, shape | {"num_attention_heads": 2, "num_key_value_heads": 1}, 3, 32)
    assert figures["graphs equal eager"]
    assert min(figures["Lorakeet, tokens/s"], figures["PEFT, tokens/s"]) > 0
