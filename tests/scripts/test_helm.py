"""The Helm chart, installed on a real API server, in namespaces that enforce the strictest pod security."""

import json
from pathlib import Path

import pytest
from torch.distributed.run import parse_args as parse_torchrun_args

from lorakeet.cli import main
from tests.support.kubernetes import api_server

CHART = Path(__file__).parents[2] / "scripts/helm/lorakeet"
LEAST = {"model": "org/model", "allowUnauthenticated": True}
WHOLE_PODS = {
    "model": "/models/it's: #1",
    "apiKeysSecret": "keys",
    "registry": {"secret": "database", "adapterStore": "s3://bucket/prefix"},
    "environmentSecrets": ["s3"],
    "autoscaling": {"enabled": True},
    "server": {
        "gpus": 2,
        "flags": ["--tensor-parallel", 2],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    },
}
SPANNING = LEAST | {"executorSecret": "link", "server": {"gpus": 8, "executorPods": 2, "drainSeconds": 300}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture
def install(cluster, tmp_path):
    def run(namespace, values):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.call("/api/v1/namespaces", {"metadata": {"name": namespace, "labels": labels}})
        (tmp_path / "values.json").write_text(json.dumps(values))
        return cluster.helm(
            "install", "lorakeet", CHART, "--namespace", namespace, "--values", tmp_path / "values.json"
        )

    return run


def listed(cluster, namespace, group, kind):
    return {item["metadata"]["name"]: item for item in cluster.call(f"/{group}/namespaces/{namespace}/{kind}")["items"]}


def pod_templates(cluster, namespace):
    workloads = listed(cluster, namespace, "apis/apps/v1", "deployments")
    workloads |= listed(cluster, namespace, "apis/apps/v1", "statefulsets")
    return {name: workload["spec"]["template"] for name, workload in workloads.items()}


def settings_of(container, stand_in):
    """Parses a container's command line with the programs' own parsers. Its mounted files are stood in for."""
    arguments = container["args"]
    if container.get("command") == ["torchrun"]:
        torchrun = parse_torchrun_args(arguments)
        assert (torchrun.module, torchrun.training_script) == (True, "lorakeet")
        arguments = torchrun.training_script_args
    name, *flags = arguments
    mounts = [mount["mountPath"] for mount in container.get("volumeMounts", ())]
    for index, flag in enumerate(flags):
        option, _, value = flag.partition("=")
        if value.startswith("/etc/"):
            assert str(Path(value).parent) in mounts
            flags[index] = f"{option}={stand_in}"
    return main.commands[name].make_context(name, flags).params


@pytest.mark.parametrize(("namespace", "values"), [("least", LEAST), ("whole", WHOLE_PODS), ("spanning", SPANNING)])
def test_its_pods_are_admitted_and_their_commands_parse(cluster, install, namespace, values):
    done = install(namespace, values)
    assert (done.returncode, done.stderr) == (0, "")
    templates = pod_templates(cluster, namespace)
    for name, template in templates.items():
        pod = {"metadata": {"name": name}, "spec": template["spec"]}
        cluster.call(f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)
        (container,) = template["spec"]["containers"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        settings = settings_of(container, stand_in=__file__)
        linger = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
        assert linger + settings.get("grace_period", 30) < template["spec"]["terminationGracePeriodSeconds"]
        assert settings.get("model") in (None, values["model"])
        if settings.get("device") == "cuda":
            assert container["resources"]["limits"]["nvidia.com/gpu"] == str(values.get("server", {}).get("gpus", 1))

    selectors = [service["spec"]["selector"] for service in listed(cluster, namespace, "api/v1", "services").values()]
    budgets = listed(cluster, namespace, "apis/policy/v1", "poddisruptionbudgets")
    for selector in selectors + [budget["spec"]["selector"]["matchLabels"] for budget in budgets.values()]:
        assert any(selector.items() <= template["metadata"]["labels"].items() for template in templates.values())
    for scaler in listed(cluster, namespace, "apis/autoscaling/v2", "horizontalpodautoscalers").values():
        assert scaler["spec"]["scaleTargetRef"]["name"] in templates
    assert len(templates) == (5 if values is SPANNING else 2)


def test_bad_values_are_refused_by_cause(install):
    for index, (values, cause) in enumerate(
        [
            ({"allowUnauthenticated": True}, "model must be set"),
            ({"model": "m"}, "set apiKeysSecret"),
            (LEAST | {"registry": {"secret": "database"}}, "needs registry.adapterStore"),
            (LEAST | {"registry": {"adapterStore": "/store"}}, "needs registry.secret"),
            (LEAST | {"server": {"executorPods": 2}}, "needs executorSecret"),
            (SPANNING | {"autoscaling": {"enabled": True}}, "cannot go with"),
            (LEAST | {"server": {"gpu": 1}}, "gpu"),
        ]
    ):
        done = install(f"bad-{index}", values)
        assert done.returncode
        assert cause in done.stderr
