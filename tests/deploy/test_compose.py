"""compose.yaml as Compose reads it. tests/containers runs it."""

from pathlib import Path

import pytest
import yaml

from draftmesh.shared.settings import ListenSettings
from tests.deploy.files import ROOT, compose_services, documented_yaml

SERVICES = ("gateway", "worker", "ingest", "kv-index")


@pytest.fixture(scope="module")
def services():
    return compose_services()


def test_only_three_ports_are_published_and_on_loopback(services):
    published = {(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", ())}
    assert published == {(name, "127.0.0.1") for name in ("gateway", "prometheus", "grafana")}


@pytest.mark.parametrize("name", SERVICES)
def test_services_can_be_reached_and_have_time_to_drain(services, name):
    service = services[name]
    assert service["environment"]["DRAFTMESH_HOST"] == "0.0.0.0"
    assert service["environment"]["DRAFTMESH_ALLOW_UNAUTHENTICATED"] == "true"
    assert list(service["networks"]) == ["default"]
    assert "container_name" not in service
    assert int(service["stop_grace_period"].removesuffix("s")) >= ListenSettings().drain_s + 10


@pytest.mark.parametrize(("variables", "target"), [({}, "service"), ({"IMAGE_TARGET": "worker"}, "worker")])
def test_one_service_builds_the_image_of_all(variables, target):
    services = compose_services(**variables)
    assert {services[name]["image"] for name in (*SERVICES, "corpus", "setup")} == {f"draftmesh:{target}"}
    assert [service["build"]["target"] for service in services.values() if "build" in service] == [target]


def test_a_password_from_a_variable_is_on_no_command_line():
    services = compose_services(REDIS_PASSWORD="chosen-one", GRAFANA_PASSWORD="chosen-too").values()
    assert "chosen" in str([service.get("environment") for service in services])
    assert "chosen" not in str([service | {"environment": None} for service in services])


def test_mounted_files_exist(services):
    bound = [volume for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"]
    assert len(bound) == 4
    assert all(Path(volume["source"]).exists() and volume["read_only"] for volume in bound)


def test_prometheus_scrapes_each_service_and_every_replica_of_the_worker(services):
    jobs = yaml.safe_load((ROOT / "dashboards/prometheus/prometheus.yml").read_text())["scrape_configs"]
    jobs = {job["job_name"]: job for job in jobs}
    [found] = jobs["worker"]["dns_sd_configs"]
    assert (found["names"], found["type"]) == (["worker"], "A")
    targets = [f"worker:{found['port']}"]
    targets += [target for job in jobs.values() for each in job.get("static_configs", ()) for target in each["targets"]]
    assert sorted(target.partition(":")[0] for target in targets) == sorted(SERVICES)
    for name, port in (target.split(":") for target in targets):
        assert f"--port={port}" in services[name]["command"]
    assert set(services["prometheus"]["networks"]) == {"default", *services["grafana"]["networks"]}


def test_the_gpu_file_changes_the_worker_and_lets_no_gateway_start_without_keys(services):
    with_gpu = compose_services("compose.gpu.yaml")
    assert [name for name in services if with_gpu[name] != services[name]] == ["gateway", "worker"]
    assert with_gpu["gateway"]["environment"]["DRAFTMESH_ALLOW_UNAUTHENTICATED"] == "false"
    worker = with_gpu["worker"]
    assert worker["environment"] == services["worker"]["environment"] | {"DRAFTMESH_DEVICE": "cuda"}
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert (worker["image"], worker["build"]["target"]) == ("draftmesh-worker-cuda", "worker-cuda")


def test_a_further_model_is_a_worker_that_prometheus_and_kv_index_find(services):
    with_models = compose_services(COMPOSE_PROFILES="rag", DRAFTMESH_MAX_MODEL_LEN="8192")
    assert with_models.keys() - services.keys() == {"embedder", "reranker"}
    worker = with_models["worker"]
    for service in with_models["embedder"], with_models["reranker"]:
        differences = {key for key, value in worker["environment"].items() if service["environment"].get(key) != value}
        assert differences == {"DRAFTMESH_MODEL", "DRAFTMESH_MAX_MODEL_LEN"}
        assert {key for key, value in service.items() if worker.get(key) != value} == {
            "environment",
            "networks",
            "profiles",
        }
        assert service["networks"] == {"default": {"aliases": ["worker"]}}
    assert "DRAFTMESH_MODEL" not in services["kv-index"]["environment"]


def test_the_documented_override_gives_the_gateway_its_keys(tmp_path):
    (tmp_path / "override.yaml").write_text(documented_yaml("services:"))
    gateway = compose_services(tmp_path / "override.yaml")["gateway"]
    targets = {volume["target"] for volume in gateway["volumes"]}
    keys_folder, _, _ = gateway["environment"]["DRAFTMESH_API_KEYS_FILE"].rpartition("/")
    assert targets == {"/models", "/data", "/redis-password", "/local", keys_folder}
    assert gateway["environment"]["DRAFTMESH_ALLOW_UNAUTHENTICATED"] == "false"
