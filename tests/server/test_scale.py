"""Replicas, shards and other hosts, with real processes on Gloo."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.clients import Client
from lorakeet.common.errors import StartupError
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.parallel import Parallel
from lorakeet.executor.model.weights import Weights
from lorakeet.executor.process.device import open_kernels
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from scripts.server import LORAKEET, Process, Server
from tests.server.test_vision import ADAPTERS, OPTIONS
from tests.support import exports, quantize, tiny, vision
from tests.support.calls import GREEDY, SCORED, ask, ask_together, assert_matches, eventually, join
from tests.support.commands import certificate, failure


def test_one_kv_head_on_two_ranks_with_a_quantized_base(tmp_path):
    base = tiny.save_model(tmp_path / "base", num_key_value_heads=1, vocab_size=301, attention_bias=True)
    folder, widened = quantize.gptq(base, tmp_path, shuffled=True, skip=["up_proj"])
    adapter = tiny.save_adapter(widened, tmp_path / "a", use_dora=True, target_modules=[*tiny.PROJECTIONS, "lm_head"])
    with Server(folder, "--adapter", f"a={adapter}", "--tensor-parallel", 2) as server:
        answer = ask(server, tiny.prompt(30), adapter="a", max_tokens=9, **SCORED)
    assert_matches(answer, tiny.prompt(30), tiny.load_peft(widened, adapter))


def test_three_uneven_stages_with_tied_embeddings_and_drafts(tmp_path):
    base = tiny.save_model(tmp_path / "base", num_hidden_layers=4, tie_word_embeddings=True)
    adapter = tiny.save_adapter(base, tmp_path / "a", target_modules=["v_proj", "embed_tokens", "lm_head"])
    oracle, prompts = tiny.load_peft(base, adapter), [tiny.prompt(length) * 2 for length in (1, 5, 9, 20, 33)]
    flags = "--pipeline-parallel", 3, "--pipeline-layers", "1,2,1", "--max-batch-tokens", 16, "--speculate", "ngram"
    with Server(base, "--adapter", f"a={adapter}", *flags) as server, Client(server.address) as client:
        answers = ask_together(server, [(prompt, SCORED | {"adapter": "a", "max_tokens": 30}) for prompt in prompts])
        (vector,) = client.embed(prompts[-1:], adapter="a")
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_matches(answer, prompt, oracle)
    hidden = oracle(input_ids=torch.tensor(prompts[-1:]), output_hidden_states=True).hidden_states[-1]
    assert (torch.tensor(vector) - hidden[0, -1]).abs().max() < 2e-3


def test_lfm2_vl_on_both_and_a_lost_rank_restarts_its_group(tmp_path):
    base, image = vision.save_lfm2_vl(tmp_path / "base"), vision.picture(300, 170)
    for name in ("dora", "saved", "all"):
        tiny.save_adapter(base, tmp_path / "adapters" / name, **ADAPTERS[name])
    flags = "--adapter-dir", tmp_path / "adapters", "--tensor-parallel", 2, "--pipeline-parallel", 2
    with Server(base, *flags) as server, Client(server.address) as client:
        for name in ("dora", "saved", "all"):
            oracle = vision.Oracle(base, tmp_path / "adapters" / name, "a<image>", [image])
            options = {"adapter": name, "images": [vision.encoded(image)]}
            assert_matches(ask(server, "a<image>", **options, **OPTIONS), oracle.prompt, oracle)
        options |= {"max_tokens": 100, "seed": 3, "ignore_eos": True}
        undisturbed, before = ask(server, "a<image>", **options), client.server_info().executors
        first = next(stream := client.generate("a<image>", **options))
        os.kill(before[1].pid, signal.SIGKILL)
        assert join([first, *stream]).token_ids == undisturbed.token_ids
        assert not {e.pid for e in before} & {e.pid for e in client.server_info().executors}
        assert "Traceback" not in server.log


def test_sizes_that_do_not_divide_are_refused_with_those_that_would(tied):
    spec = ModelSpec.from_pretrained(tied)
    with pytest.raises(StartupError, match="these sizes would: 1, 2, 4"):
        plan_shards(spec.architecture, tensor=3)
    with pytest.raises(StartupError, match="2 layers"):
        plan_shards(spec.architecture, pipeline=3)


def test_each_rank_loads_about_its_share(untied):
    def loaded(shards, rank):
        kernels, sizes = open_kernels("reference", "cpu", torch.float32), []
        pack, kernels.pack = kernels.pack, lambda matrix, bias=None: sizes.append(matrix.numel()) or pack(matrix, bias)
        Model(Weights(Checkpoint(spec), kernels, Parallel(shards, rank)))
        return sum(sizes)

    spec = ModelSpec.from_pretrained(untied)
    whole = loaded(plan_shards(spec.architecture), 0)
    assert [loaded(plan_shards(spec.architecture, 2, 2), rank) for rank in range(4)] == [whole // 4] * 4


def test_replicas_join_and_drain_while_serving(tied, plain_adapters, server, tmp_path):
    link, options = f"unix:{tmp_path}/link", GREEDY | {"adapter": "r4", "max_tokens": 1500}
    expected = ask(server, [5], **options).token_ids
    with (
        Server(tied, "--adapter-dir", plain_adapters, "--executor-listen", link) as own,
        Process("executor", "--scheduler", link) as joiner,
        Client(own.address) as client,
    ):
        tensors = load_file(tied / "model.safetensors")
        other = exports.with_tensors(tied, tmp_path / "other", {name: 2 * tensor for name, tensor in tensors.items()})
        refusal = failure("executor", "--scheduler", link, "--dtype", "float16", "--model", other)
        assert "dtype is float16, and the scheduler's is float32" in refusal
        assert "weights is" in refusal
        eventually(lambda: len(client.server_info().replicas) == 2)
        streams = [client.generate([5], **options) for _ in range(8)]
        firsts = [next(stream) for stream in streams]
        assert all(replica.adapters_in_use for replica in client.server_info().replicas)  # The hot adapter has spread.
        joiner.process.terminate()
        assert [join([first, *stream]).token_ids for first, stream in zip(firsts, streams, strict=True)] == [
            expected
        ] * 8
        assert joiner.process.wait(20) == 0
        info = client.server_info()
        assert (len(info.replicas), info.executor_restarts) == (1, 0)


def test_the_executor_port_over_tcp_needs_its_secret(tied, tmp_path):
    (secret := tmp_path / "secret").write_text("s" * 32)
    (wrong := tmp_path / "wrong").write_text("w" * 32)
    flags = "scheduler", "--model", tied, "--listen", "127.0.0.1:0", "--executor-listen", "127.0.0.1:0"
    assert "--executor-secret-file" in failure(*flags)
    with Process(*flags, "--executor-secret-file", secret) as scheduler:
        address = scheduler.wait_for(r"may dial (\S+)\.\n")[1]
        assert "secret is missing or wrong" in failure(
            "executor", "--scheduler", address, "--executor-secret-file", wrong
        )


@pytest.fixture
def two_hosts():
    """Network namespaces, joined by a virtual cable."""
    names, ip = (
        [f"lorakeet{os.getpid()}{side}" for side in "ab"],
        lambda line: subprocess.run(["ip", *line.split()], check=True),
    )
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError:
            pytest.skip("network namespaces cannot be made here")
        for number, name in enumerate(names, 1):
            for line in (f"address add 10.77.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {line}")
        # Each command also gets its own /proc, so that it cannot reach the scheduler's memory.
        yield [
            ["ip", "netns", "exec", name, "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
            for name in names
        ]


def test_two_hosts_started_by_torchrun_serve_an_upload(two_hosts, tied, plain_adapters, tmp_path):
    (secret := tmp_path / "secret").write_text("s" * 32)
    cert, key = certificate(tmp_path, "scheduler", "10.77.0.1")
    shared, public = ("--executor-secret-file", secret), f"unix:{tmp_path}/public"
    flags = "--executor-listen", "10.77.0.1:7000", "--executor-tls-cert", cert, "--executor-tls-key", key, *shared
    with ExitStack() as stack:

        def start(program, *arguments):
            process = stack.enter_context(Process(*arguments, program=program))
            stack.callback(process.process.kill)  # unshare ignores SIGTERM.
            return process

        scheduler = start(
            [*two_hosts[0], *LORAKEET], "scheduler", "--model", tied, "--listen", public, "--tensor-parallel", 2, *flags
        )
        for rank, host in enumerate(two_hosts):
            torchrun = [*host, sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
            torchrun += ["--master-addr=10.77.0.1", "--master-port=7001", "-m", "lorakeet"]
            start(torchrun, "executor", "--scheduler", "10.77.0.1:7000", "--ca-cert", cert, *shared)
        scheduler.wait_for("Serving ")
        with Client(public, timeout=60) as client:
            client.upload_adapter("sent", plain_adapters / "r17")
            answer = join(client.generate(tiny.prompt(20), adapter="sent", max_tokens=5, **SCORED))
        assert scheduler.log.count("over gRPC") == 2
    assert_matches(answer, tiny.prompt(20), tiny.load_peft(tied, plain_adapters / "r17"))
