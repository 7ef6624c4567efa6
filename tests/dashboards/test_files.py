"""The files under dashboards/, without a mesh."""

import runpy
from pathlib import Path

import pytest
import yaml

from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.services.kv_index.settings import KvIndexSettings
from draftmesh.services.worker.settings import WorkerSettings

ROOT = Path(__file__).parents[2]
GRAFANA, PROMETHEUS = ROOT / "dashboards/grafana", ROOT / "dashboards/prometheus"


# The classic schema is deliberate: older Grafanas import it too.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_dashboards_are_what_the_script_writes():
    committed = {path.name: path.read_text() for path in (GRAFANA / "dashboards").iterdir()}
    assert committed == runpy.run_path(GRAFANA / "generate.py")["files"](), "run dashboards/grafana/generate.py"


def test_promtool_passes_the_config_and_the_rules(promtool):
    promtool("check", "config", PROMETHEUS / "prometheus.yml")
    promtool("test", "rules", PROMETHEUS / "alerts_test.yml")


def test_every_alert_is_tested_and_documented_and_says_what_to_do():
    [group] = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        assert f'alertname="{rule["alert"]}"' in (PROMETHEUS / "alerts_test.yml").read_text()
        assert f"`{rule['alert']}`" in (ROOT / "docs/guide/monitoring.md").read_text()
        assert rule["annotations"].keys() == {"summary", "action"}


def test_the_targets_are_the_default_ports():
    jobs = {
        job["job_name"]: job for job in yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())["scrape_configs"]
    }
    assert jobs["worker"]["dns_sd_configs"][0]["port"] == WorkerSettings.port
    for name, settings in {"gateway": GatewaySettings, "ingest": IngestSettings, "kv-index": KvIndexSettings}.items():
        assert jobs[name]["static_configs"] == [{"targets": [f"{name}:{settings.port}"]}]
