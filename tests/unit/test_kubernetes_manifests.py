"""Validate the Kubernetes manifests against the Kubernetes schemas, without a cluster."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from swishpress.jobs.settings import Settings

MANIFEST_DIRECTORY = Path(__file__).parents[2] / "deploy/kubernetes"
RESOURCES = [
    resource for path in sorted(MANIFEST_DIRECTORY.glob("*.yaml")) for resource in yaml.safe_load_all(path.read_text())
]


@pytest.mark.parametrize(
    "resource", RESOURCES, ids=lambda resource: f"{resource['kind']}-{resource['metadata']['name']}"
)
def test_manifest_against_strict_kubernetes_schema_is_valid(resource):
    assert kubernetes_validate.validate(resource, "1.34", strict=True) == "1.34"


def test_config_map_names_only_existing_settings():
    (variables,) = (resource["data"] for resource in RESOURCES if resource["kind"] == "ConfigMap")
    setting_names = {name.removeprefix("SWISHPRESS_").lower() for name in variables if name.startswith("SWISHPRESS_")}
    assert set() < setting_names <= set(Settings.model_fields)


def test_deployments_stop_old_pods_before_starting_new_ones():
    strategies = [resource["spec"].get("strategy") for resource in RESOURCES if resource["kind"] == "Deployment"]
    assert strategies == [{"type": "Recreate"}] * 3


def test_documented_upgrade_stops_every_deployment_and_waits_for_its_pods():
    manual = (MANIFEST_DIRECTORY.parents[1] / "docs/operations.md").read_text()
    scaled_names = re.search(r"kubectl scale --replicas=0 deployment ([\w -]+)", manual)[1].split()
    label, value = re.search(r"kubectl wait --for=delete pod -l (\S+)=(\S+)", manual).groups()
    deployments = [resource for resource in RESOURCES if resource["kind"] == "Deployment"]
    assert sorted(scaled_names) == sorted(deployment["metadata"]["name"] for deployment in deployments)
    assert {deployment["spec"]["template"]["metadata"]["labels"][label] for deployment in deployments} == {value}
