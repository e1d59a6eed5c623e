"""The Compose files and the Kubernetes manifests."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import yaml

from semlink.errors import UnavailableError
from semlink.serving.launcher import SERVICES
from semlink.settings import Settings
from tests.helpers.inputs import REPOSITORY_ROOT
from tests.helpers.processes import build_command, run_cli, wait_until


def resolve_compose_services(*options):
    output = subprocess.check_output(["docker-compose", *options, "config"], cwd=REPOSITORY_ROOT)
    return yaml.safe_load(output)["services"]


@pytest.fixture(scope="module")
def fleet_services():
    return resolve_compose_services("--profile", "fleet")


@pytest.fixture(scope="module")
def replicated_services():
    return resolve_compose_services("-f", "docker-compose.yml", "-f", "deploy/compose-replicas.yml")


@pytest.fixture(scope="module")
def kubernetes_objects():
    output = subprocess.check_output(["kubectl", "kustomize", REPOSITORY_ROOT / "deploy/kubernetes"])
    return list(yaml.safe_load_all(output))


@pytest.fixture(scope="module")
def containers(kubernetes_objects):
    workloads = [item for item in kubernetes_objects if item["kind"] in ("Deployment", "StatefulSet")]
    return [container for workload in workloads for container in workload["spec"]["template"]["spec"]["containers"]]


@pytest.fixture(params=SERVICES)
def container(request, containers):
    (container,) = [container for container in containers if container["command"][-1] == request.param]
    return container


@pytest.fixture
def setting_values(kubernetes_objects, container):
    """The container's environment, by the name of the `Settings` field."""
    (shared_variables,) = [item["data"] for item in kubernetes_objects if item["kind"] == "ConfigMap"]
    variables = shared_variables | {variable["name"]: variable.get("value", "secret") for variable in container["env"]}
    return {name.removeprefix("SEMLINK_").lower(): value for name, value in variables.items()}


@pytest.mark.requires_program("docker-compose")
class TestComposeFiles:
    def test_fleet_profile_names_its_receivers(self, fleet_services):
        assert fleet_services["receiver-3"]["environment"]["SEMLINK_RECEIVER_NAME"] == "edge-3"

    def test_ports_are_published_only_on_loopback(self, fleet_services):
        ports = [port for service in fleet_services.values() for port in service.get("ports", [])]
        assert {port["host_ip"] for port in ports} == {"127.0.0.1"}

    def test_every_service_but_the_base_station_is_replicated(self, replicated_services):
        names = {name for name, service in replicated_services.items() if "deploy" in service}
        assert names == {"transmitter", "channel", "receiver"}

    def test_replicated_channel_publishes_no_port(self, replicated_services):
        assert "ports" not in replicated_services["channel"]


@pytest.mark.requires_program("kubectl")
class TestKubernetesManifests:
    def test_each_service_has_one_container(self, containers):
        assert sorted(container["command"][-1] for container in containers) == sorted(SERVICES)

    def test_environment_variables_are_settings(self, setting_values):
        assert setting_values.keys() <= Settings(**setting_values).model_fields_set

    def test_addresses_resolve_to_service_ports(self, kubernetes_objects, setting_values):
        service_addresses = {
            f"{item['metadata']['name']}:{port['port']}"
            for item in kubernetes_objects
            for port in item.get("spec", {}).get("ports", [])
        }
        assert set(re.findall(r"[a-z][\w-]+:\d+", " ".join(setting_values.values()))) <= service_addresses

    def test_container_port_equals_the_configured_port(self, container, setting_values):
        configured_port = getattr(Settings(**setting_values), container["command"][-1] + "_port")
        assert container["ports"][0]["containerPort"] == configured_port

    def test_container_has_probes_and_resources(self, container):
        assert {"startupProbe", "livenessProbe", "readinessProbe", "resources"} <= container.keys()


class ComposeEmulator:
    """Runs the Compose file's services as processes, each with its own loopback address and state directory."""

    def __init__(self, directory):
        self._directory = directory
        services = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]
        self._addresses = {name: f"127.{os.getpid() % 200 + 1}.77.{index}" for index, name in enumerate(services, 1)}
        self._services = {name: service for name, service in services.items() if "profiles" not in service}
        self._addresses_by_host_port = {}
        for name, service in services.items():
            for mapping in service.get("ports", []):
                _, host_port, container_port = mapping.split(":")
                self._addresses_by_host_port[host_port] = f"{self._addresses[name]}:{container_port}"

    def start_services(self, stack):
        for name, service in self._services.items():
            program, *arguments = service["command"]
            assert program == "semlink"
            process = stack.enter_context(
                subprocess.Popen(build_command(*arguments), env=self._build_environment(name))
            )
            stack.callback(process.terminate)
        for name in self._services:
            wait_until(partial(self._check_health, name))

    def run_command_line(self, line):
        """Run a documented command on the host or in a service's environment, and return its output."""
        line = re.sub(r"127\.0\.0\.1:(\d+)", lambda match: self._addresses_by_host_port[match[1]], line)
        match shlex.split(line):
            case ["docker", "compose", "exec", name, "semlink", *arguments]:
                # In a container, the default URL's loopback address is that container's.
                command = build_command(*arguments, "--url", f"http://{self._addresses[name]}:8001")
                return subprocess.check_output(command, env=self._build_environment(name), text=True)
            case command:
                environment = os.environ | {"no_proxy": "*"}
                return subprocess.check_output(command, cwd=REPOSITORY_ROOT, env=environment, text=True)

    def _build_environment(self, service_name):
        environment = dict(os.environ)
        for key, value in self._services[service_name]["environment"].items():
            resolved = re.sub(r"[a-z][a-z\d-]+(?=:\d)", lambda match: self._addresses[match[0]], value)
            resolved = resolved.replace("0.0.0.0", self._addresses[service_name])
            environment[key] = f"{self._directory}{resolved}" if key.endswith("_FILE") else resolved
        environment["SEMLINK_STATE"] = str(self._directory / service_name)
        return environment

    def _check_health(self, service_name):
        arguments = self._services[service_name]["healthcheck"]["test"][2:]
        completed = run_cli(*arguments, env=self._build_environment(service_name))
        if completed.returncode:
            raise UnavailableError(completed.stderr)
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="each service binds its own address in 127.0.0.0/8")
def test_readme_docker_steps_push_a_component(tmp_path):
    code_blocks = (REPOSITORY_ROOT / "README.md").read_text().split("```")
    docker_block = next(block for block in code_blocks if "docker compose up" in block)
    emulator = ComposeEmulator(tmp_path)
    with ExitStack() as stack:
        emulator.start_services(stack)
        before_push, push_output, after_push = map(emulator.run_command_line, docker_block.strip().splitlines()[2:])
    assert "edge-1 serves classes-60" in push_output
    assert '"label":"orange"' not in before_push
    assert after_push.count('"label":"orange"') == 2
