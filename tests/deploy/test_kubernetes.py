"""The manifests as Kustomize renders them. No cluster is involved."""

import os
import re
import shutil
from functools import cache
from importlib.metadata import version

import kubernetes_validate
import pytest

from draftmesh.cli.main import app
from draftmesh.shared.service import refuse_exposure
from draftmesh.shared.settings import checked
from tests.deploy.files import ROOT, documented_yaml, kubernetes_objects

OLDEST_KUBERNETES = "1.32"
SERVICES = ("gateway", "worker", "ingest", "kv-index")
POD_IP = "192.0.2.7"

rendered = cache(kubernetes_objects)
both_overlays = pytest.mark.parametrize("overlay", ["base", "gpu"])


def of_kind(overlay, *kinds):
    return {each["metadata"]["name"]: each for each in rendered(overlay) if each["kind"] in kinds}


def pods(overlay):
    return {name: each["spec"]["template"] for name, each in of_kind(overlay, "Deployment", "StatefulSet").items()}


def settings_of(overlay, name, monkeypatch):
    """What the command line makes of a container's arguments and variables, expanded in order as the kubelet does."""
    [container] = pods(overlay)[name]["spec"]["containers"]
    variables = dict(of_kind(overlay, "ConfigMap")[container["envFrom"][0]["configMapRef"]["name"]]["data"])

    def expanded(text):
        return re.sub(r"\$\((\w+)\)", lambda reference: variables[reference[1]], text)

    for variable in container["env"]:
        match variable:
            case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                value = f"the-secret-{key}"
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                value = POD_IP
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
                value = container["resources"]["requests"]["cpu"]
            case _:
                value = expanded(variable["value"])
        variables[variable["name"]] = value
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        settings = checked(app.parse_args(list(map(expanded, container["args"])))[1].arguments["settings"])
    # A misspelt variable would be ignored.
    assert all(hasattr(settings, key[10:].lower()) for key in variables if key.startswith("DRAFTMESH_"))
    return settings


@pytest.mark.parametrize("kubernetes", [OLDEST_KUBERNETES, "1.37"])
def test_every_object_fits_its_schema(kubernetes):
    objects = rendered("base") + [each for each in rendered("gpu") if each not in rendered("base")]
    assert {kubernetes_validate.validate(each, kubernetes, strict=True) for each in objects} == {kubernetes}


@both_overlays
@pytest.mark.parametrize("name", SERVICES)
def test_containers_start_on_their_ports_and_have_time_to_drain(overlay, name, monkeypatch):
    settings, pod = settings_of(overlay, name, monkeypatch), pods(overlay)[name]["spec"]
    [container] = pod["containers"]
    refuse_exposure(settings, has_keys=getattr(settings, "has_keys", None))
    assert settings.allow_unauthenticated == (name != "gateway")
    assert settings.redis_url == "redis://:the-secret-redis-password@redis:6379"
    ports = {"http": settings.port}
    if name == "worker":
        assert (settings.host, settings.threads) == (POD_IP, 4)
        ports |= {"kv-events": settings.kv_events_port, "kv-replay": settings.kv_replay_port}
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == ports
    assert of_kind(overlay, "Service")[name]["spec"]["ports"][0]["port"] == settings.port
    pause_s = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] >= pause_s + settings.drain_s + 10
    assert container["readinessProbe"]["httpGet"]["path"] == "/health"
    assert container["livenessProbe"]["httpGet"]["path"] == ("/health" if name == "worker" else "/metrics")
    assert container["image"].endswith(f":{version('draftmesh')}")


def test_the_gpu_overlay_gives_the_worker_a_gpu(monkeypatch):
    [container] = pods("gpu")["worker"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert container["image"].startswith("draftmesh-worker-cuda:")
    assert settings_of("gpu", "worker", monkeypatch).device == "cuda"


@both_overlays
def test_the_autoscaler_acts_before_a_batch_is_full(overlay, monkeypatch):
    metrics = of_kind(overlay, "HorizontalPodAutoscaler")["worker"]["spec"]["metrics"]
    targets = {each["pods"]["metric"]["name"]: int(each["pods"]["target"]["averageValue"]) for each in metrics}
    assert (
        targets["draftmesh_worker_requests_running"] == 0.75 * settings_of(overlay, "worker", monkeypatch).max_running
    )
    assert "replicas" not in of_kind(overlay, "Deployment")["worker"]["spec"]


def test_the_documented_overlay_sets_the_images_and_the_model(tmp_path):
    shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/kustomization.yaml").write_text(documented_yaml("resources:"))
    overlay = tmp_path / "mine"
    [(name, settings)] = of_kind(overlay, "ConfigMap").items()
    assert settings["data"].items() >= {("DRAFTMESH_MODEL", "Qwen/Qwen3-0.6B"), ("DRAFTMESH_HOST", "0.0.0.0")}
    for service in SERVICES:
        [container] = pods(overlay)[service]["spec"]["containers"]
        assert container["image"].startswith("REGISTRY/")
        assert container["envFrom"] == [{"configMapRef": {"name": name}}]


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    assert all(each["operator"] == "In" for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def admits(peer, namespace, labels):
    namespaces = peer.get("namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": "draftmesh"}})
    return selects(namespaces, {"kubernetes.io/metadata.name": namespace}) and selects(peer["podSelector"], labels)


def reachable(namespace, labels):
    """The (pod, port) pairs that the policies open to a pod with these labels."""
    opened = set()
    for name, pod in pods("base").items():
        policies = [each["spec"] for each in of_kind("base", "NetworkPolicy").values()]
        policies = [policy for policy in policies if selects(policy["podSelector"], pod["metadata"]["labels"])]
        assert policies, f"no policy closes {name}"
        ports = {port["name"] for port in pod["spec"]["containers"][0]["ports"]}
        for rule in (rule for policy in policies for rule in policy["ingress"]):
            if "from" not in rule or any(admits(peer, namespace, labels) for peer in rule["from"]):
                opened |= {(name, port["port"]) for port in rule["ports"] if port["port"] in ports}
    return opened


def test_the_network_policies_open_what_the_mesh_needs_and_no_more():
    public, store = {("gateway", "http")}, {("redis", "redis")}
    every_service = {(name, "http") for name in SERVICES}
    labels = {name: pod["metadata"]["labels"] for name, pod in pods("base").items()}
    assert reachable("draftmesh", labels["gateway"]) == every_service | store | {("worker", "kv-events")}
    assert reachable("draftmesh", labels["kv-index"]) == public | store | {
        ("worker", "kv-events"),
        ("worker", "kv-replay"),
    }
    assert reachable("draftmesh", labels["worker"]) == reachable("draftmesh", labels["ingest"]) == public | store
    assert reachable("monitoring", {"app.kubernetes.io/name": "prometheus"}) == every_service
    assert reachable("draftmesh", {}) == reachable("monitoring", {}) == reachable("other", labels["gateway"]) == public
