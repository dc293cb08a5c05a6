"""The manifests against KubeRay's and Kubernetes' schemas, and against each other."""

import copy
import shlex
from functools import cache

import jsonschema
import pytest
import yaml

from fleetcheck.coordinator.spec.loading import load_spec
from tests.support.commands import parsed
from tests.support.needs import ROOT, shared

FOLDER = ROOT / "deploy" / "kuberay"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
RESOURCES = {
    resource["kind"]: resource
    for name in (*KUSTOMIZATION["resources"], "gate.yaml")
    for resource in yaml.safe_load_all((FOLDER / name).read_text())
}
CLUSTER = RESOURCES["RayCluster"]
HEAD = CLUSTER["spec"]["headGroupSpec"]["template"]["spec"]
WORKERS = {group["groupName"]: group for group in CLUSTER["spec"]["workerGroupSpecs"]}
MONITOR = RESOURCES["Deployment"]["spec"]["template"]


def closed(schema):
    """Refuse unknown keys, as `kubectl apply` does."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    has_fields = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False, **inner} if has_fields else inner


@cache
def kuberay_validator(kind):
    text = shared(f"kuberay/ray.io_{kind.lower()}s.yaml").read_text()
    definition = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    (version,) = [v for v in definition["versions"] if v["name"] == "v1"]
    return jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))


def validate(resource):
    if resource["apiVersion"] == "ray.io/v1":
        kuberay_validator(resource["kind"]).validate(resource)
    else:
        kubernetes = pytest.importorskip("kubernetes_validate")
        for version in ("1.30", kubernetes.utils.latest_version()):
            kubernetes.validate(resource, version, strict=True)


def spec_path_in(pod):
    (generated,) = KUSTOMIZATION["configMapGenerator"]
    (volume,) = [v for v in pod["volumes"] if v.get("configMap") == {"name": generated["name"]}]
    (mount,) = [m for m in pod["containers"][0]["volumeMounts"] if m["name"] == volume["name"]]
    return f"{mount['mountPath']}/{generated['files'][0]}"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RayCluster", "RayJob", "Deployment", "Service"])
def test_the_manifest_is_valid_and_a_misspelt_key_would_not_be(kind):
    validate(RESOURCES[kind])
    misspelt = copy.deepcopy(RESOURCES[kind])
    misspelt["spec"]["replicaz"] = 1
    with pytest.raises(jsonschema.ValidationError, match="replicaz"):
        validate(misspelt)


def test_the_spec_describes_the_worker_groups():
    groups = load_spec(FOLDER / "spec.yaml").groups
    assert {group.name for group in groups} == set(WORKERS) == {"amd", "blackwell"}
    for group in groups:
        workers = WORKERS[group.name]
        assert (group.select.labels, group.expect) == (workers["labels"], workers["replicas"])
        limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
        (gpus,) = [int(count) for name, count in limits.items() if name.endswith("/gpu")]
        (entry,) = [entry for entry in group.entries if entry.name == "gpus"]
        assert entry.check.count == gpus


def test_the_gate_runs_the_spec_that_the_head_mounts():
    job = RESOURCES["RayJob"]["spec"]
    assert job["clusterSelector"] == {"ray.io/cluster": CLUSTER["metadata"]["name"]}
    program, *arguments = shlex.split(job["entrypoint"])
    assert (program, parsed(arguments)["spec"]) == ("fleetcheck", spec_path_in(HEAD))


def test_the_monitor_reaches_the_head_and_the_service_reaches_the_monitor():
    (container,) = MONITOR["spec"]["containers"]
    options = parsed(container["args"])
    assert options["spec"] == spec_path_in(MONITOR["spec"])
    head_ports = {port["name"]: port["containerPort"] for port in HEAD["containers"][0]["ports"]}
    name = CLUSTER["metadata"]["name"]
    assert options["address"] == f"ray://{name}-head-svc:{head_ports['client']}"
    service = RESOURCES["Service"]["spec"]
    assert service["selector"] == MONITOR["metadata"]["labels"]
    (port,) = [p for p in container["ports"] if p["name"] == service["ports"][0]["targetPort"]]
    assert options["listen"] == f"0.0.0.0:{port['containerPort']}"


def test_every_image_can_be_replaced_in_one_place():
    pods = [HEAD, MONITOR["spec"], *(group["template"]["spec"] for group in WORKERS.values())]
    images = {container["image"] for pod in pods for container in pod["containers"]}
    assert images == {image["name"] for image in KUSTOMIZATION["images"]}
