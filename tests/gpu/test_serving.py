"""Real servers and executors on the pretend GPU, through gRPC."""

import pytest

from lorakeet.clients import Client
from scripts.server import Process, Server
from tests.support import tiny
from tests.support.calls import GREEDY, SCORED, ask, ask_together, assert_matches
from tests.support.pretend_gpu.remote import FAILURE, RemoteGPU

SMALL = "--max-batch-tokens", 8, "--max-context", 64, "--kv-memory", "1MiB", "--adapter-memory", "1MiB"
SILENCE_SECONDS = 4  # after which the scheduler gives an executor up


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return tiny.save_adapter(base, tmp_path_factory.mktemp("adapter"), target_modules=["q_proj", "up_proj", "lm_head"])


@pytest.fixture(scope="module")
def served(base, adapter, tmp_path_factory):
    gpu = RemoteGPU(tmp_path_factory.mktemp("gpu"), counting=True)
    flags = "--adapter", f"a={adapter}", "--dtype", "float32", "--executor-timeout", SILENCE_SECONDS
    with Server(base, *SMALL, *flags, env=gpu.environment) as server:
        assert "ready on cuda:0, with the triton kernels" in server.log
        gpu.stop_counting()
        yield gpu, server
        assert "Traceback" not in server.log


def test_answers_come_without_a_compile_a_capture_or_a_wait_of_the_steps_thread(served, base, adapter):
    gpu, server = served
    gpu.forget()
    prompts = [tiny.prompt(10), tiny.prompt(3, seed=1)]
    sampled = {"adapter": "a", "temperature": 0.8, "top_p": 0.9, "seed": 1, "frequency_penalty": 0.3}
    requests = [(prompts[0], SCORED | {"max_tokens": 3}), (prompts[1], SCORED | sampled | {"max_tokens": 4})]
    answers = ask_together(server, requests)
    assert_matches(answers[0], prompts[0], tiny.load_peft(base))
    assert_matches(answers[1], prompts[1], tiny.load_peft(base, adapter))
    assert ask(server, [5], regex="[ab]c", temperature=0).text in ("ac", "bc")

    assert gpu.variants == []
    assert gpu.captures == []
    assert gpu.waits
    assert [wait for wait in gpu.waits if wait.thread == "MainThread"] == []


def test_a_step_may_outlast_the_limit_on_silence(served, base):
    gpu, server = served
    gpu.delay_next_wait(1.5 * SILENCE_SECONDS)
    assert_matches(ask(server, [5], max_tokens=1, **SCORED), [5], tiny.load_peft(base))
    with Client(server.address) as client:
        assert client.server_info().executor_restarts == 0


def test_an_executor_on_the_second_gpu_restarts_there_after_a_fault(base, tmp_path):
    gpu = RemoteGPU(tmp_path / "gpu", counting=True, count=2)
    link = f"unix:{tmp_path}/link"
    flags = "--model", base, "--listen", "127.0.0.1:0", "--executor-listen", link, "--executor-wait", 200
    with (
        Process("scheduler", *flags, *SMALL) as scheduler,
        Process("executor", "--scheduler", link, "--device", "cuda:1", env=gpu.environment) as executor,
    ):
        scheduler.address = scheduler.wait_for(r"Serving .* on (\S+)\.\n")[1]
        gpu.fail_next_wait()
        assert len(ask(scheduler, [5], max_tokens=3, **GREEDY).token_ids) == 3
        assert FAILURE in executor.log
        assert scheduler.log.count("ready on cuda:1") == 2
