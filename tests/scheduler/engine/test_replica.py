"""When a replica is sent a second plan before the first is answered."""

import pytest

from lorakeet.link.plan import Result, Sampling
from lorakeet.protos.inference_pb2 import ExecutorInfo
from lorakeet.scheduler.engine.replica import Replica
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Request
from tests.scheduler.policy.simulation import capacity


@pytest.mark.parametrize(("prompt_length", "plans"), [(500, 2), (4000, 1)])
def test_a_gpus_step_of_one_token_does_not_make_every_prompt_seem_slow(prompt_length, plans):
    planner = Planner(capacity(max_context=4096, max_batch_tokens=4096, kv_pages=2000))
    replica = Replica([ExecutorInfo(device="cuda:0")], planner, depth=2, send=lambda _: None, dismiss=lambda: None)
    planner.add(Request([1], 1, Sampling()))
    replica.send_plans(staging=None, attachment_of=lambda _: None)
    replica.apply(Result(epoch=0, step=0, tokens=[[1]], scores={}, busy_seconds=0.008))

    planner.add(Request([2] * prompt_length, 5, Sampling()))
    replica.send_plans(staging=None, attachment_of=lambda _: None)
    assert len(planner.pending_plans) == plans
