"""A base station and two receivers, as real processes: pushes, rollbacks, outages and restarts."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from semlink import Client
from semlink.components.component import create_adapter
from semlink.components.file_format import describe_component, list_shipped_components, pack_component, unpack_component
from semlink.errors import ConflictError, NotFoundError, UnavailableError
from semlink.models.checkpoint import load_model, save_model
from semlink.samples import FOLDER
from semlink.serving.launcher import find_free_ports, launch_services
from semlink.utils.math import ceil_div
from tests.helpers.inputs import CAT, SENTENCE
from tests.helpers.processes import run_cli, run_cli_json, wait_until

SHIPPED = list_shipped_components()["classes-60"]
NAMES = ("edge-1", "edge-2")


def start_services(state, **settings):
    return launch_services(
        *find_free_ports(2), 2, state=str(state), token="secret", receiver_snr_db="edge-1=12.1,edge-2=3", **settings
    )


def create_client(services):
    return Client(services.url, services.basestation_url, "secret")


def predicts_orange_label(client, receiver):
    response = client.infer("classification", image=FOLDER / "orange.png", receiver=receiver, snr_db=12, seed=1)
    return response["result"]["label"] == "orange"


def list_receiver_states(client):
    return [(row["components"], row["sequence"]) for row in client.receivers()]


def write_component(link, path, label_index=0, **changes):
    """Write a component like the shipped one, which always predicts `label_index`."""
    metadata = unpack_component(SHIPPED.read_bytes()).metadata.model_copy(update={"rank": 1} | changes)
    weights = create_adapter(link.model, metadata).create_initial_weights(1)
    weights["head.bias"][label_index] = 99
    path.write_bytes(pack_component(metadata, weights))
    return path


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with start_services(tmp_path_factory.mktemp("deployments")) as deployment:
        yield deployment


@pytest.fixture
def admin_client(services):
    with create_client(services) as client:
        yield client
        while any(row["desired"] for row in client.receivers()):
            client.rollback(channel="ideal")


def test_push_adapts_to_each_receiver_snr_and_reports_its_cost(admin_client, services):
    links = [admin_client.infer("image", image=FOLDER / "orange.png", receiver=name)["link"] for name in (None, *NAMES)]
    assert [report["snr_db"] for report in links] == [12.1, 12.1, 3]
    job = admin_client.push("classes-60", bandwidth_hz=2e6)
    assert [predicts_orange_label(admin_client, name) for name in NAMES] == [True, True]
    for delivery, bits_per_symbol in zip(job["deliveries"], (3, 1), strict=True):
        assert delivery["symbols"]["payload"] == pytest.approx(8 * job["bytes"] / bits_per_symbol, rel=0.06)
        assert (
            delivery["symbols"]["total"]
            == delivery["symbols"]["payload"] + delivery["symbols"]["side"]
            > delivery["symbols"]["payload"]
        )
        assert delivery["airtime_s"] == delivery["symbols"]["total"] / 2e6 < delivery["whole_model"]["airtime_s"] / 100
        assert delivery["installed"] == {"classes-60": describe_component(SHIPPED.read_bytes())["digest"]}
    assert job["deliveries"][1]["airtime_s"] < job["airtime_s"]["broadcast"] < job["airtime_s"]["one_by_one"]

    station = ("--url", services.basestation_url)
    assert "edge-2 runs classes-60" in run_cli("smc", "list", *station).stdout
    rollback_process = run_cli(
        "smc", "rollback", "--to", "edge-2", *station, env=os.environ | {"SEMLINK_TOKEN": "secret"}
    )
    assert "edge-2 serves the base model" in rollback_process.stdout
    assert [predicts_orange_label(admin_client, name) for name in NAMES] == [True, False]
    with pytest.raises(ConflictError, match="no push to roll back"):
        admin_client.rollback(receiver="edge-2")


def test_versions_are_replaced_and_rolled_back_but_not_by_failed_pushes(admin_client, link, tmp_path):
    labels = describe_component(SHIPPED.read_bytes())["labels"]
    first = admin_client.push("classes-60", receiver="edge-1", mode="analog")["deliveries"][0]
    assert first["symbols"]["payload"] == ceil_div(run_cli_json("smc", "inspect", "classes-60")["values"], 2)
    fewer = write_component(link, tmp_path / "fewer.smc", labels=labels[:51])
    for component, options, cause in [
        (fewer, {}, "9 labels"),
        ("classes-60@1", {"snr_db": -30}, "too poor"),
        ("classes-60@1", {"channel": "fixed", "h": [[-1]], "csi": "none"}, "did not reach"),
    ]:
        with pytest.raises(ConflictError, match=cause):
            admin_client.push(component, receiver="edge-1", **options)
        assert predicts_orange_label(admin_client, "edge-1")
    second = admin_client.push("classes-60", receiver="edge-1", replace=True)["deliveries"][0]
    assert [row["version"] for row in admin_client.components() if row["name"] == "classes-60"] == [1, 2]
    assert not predicts_orange_label(admin_client, "edge-1")
    third = admin_client.rollback()["deliveries"][0]
    assert predicts_orange_label(admin_client, "edge-1")
    assert (
        first["installed"] != third["installed"] == {"classes-60": describe_component(SHIPPED.read_bytes())["digest"]}
    )
    assert first["sequence"] < second["sequence"] < third["sequence"]


def test_pushes_of_a_new_task_fail_no_request(admin_client, link, tmp_path):
    with pytest.raises(NotFoundError, match="unknown task 'topic'"):
        admin_client.infer("topic", SENTENCE)
    fields = {
        "name": "topic",
        "reads": "sentiment",
        "kind": "sentiment",
        "provides": "topic",
        "rate": 64,
        "split": 2,
        "labels": ["a", "b"],
    }
    paths = [write_component(link, tmp_path / f"{index}.smc", index, **fields) for index in (0, 1)]
    admin_client.push(paths[0], receiver="edge-1")
    with ThreadPoolExecutor(1) as pool:
        pushes = pool.submit(lambda: [admin_client.push(path, receiver="edge-1") for path in paths * 3])
        responses = []
        while not pushes.done():
            responses.append(admin_client.infer("topic", SENTENCE))
    assert len(responses) > len(pushes.result())
    assert {(response["link"]["rate"], response["result"]["label"]) for response in responses} == {(64, "a"), (64, "b")}


def test_partially_rejected_push_names_each_outcome(admin_client):
    with pytest.raises(ConflictError, match=r"edge-2 rejected.*min_snr_db.*edge-1 installed the change"):
        admin_client.push("classes-60@1", mode="analog", min_snr_db=6)
    assert [row["desired"] for row in admin_client.receivers()] == [["classes-60"], []]


class TestRestart:
    """The services are killed after a gallery upload, and a push to edge-2 while it was offline."""

    @pytest.fixture(scope="class")
    @staticmethod
    def outage(tmp_path_factory):
        state = tmp_path_factory.mktemp("restart")
        with start_services(state) as services, create_client(services) as client:
            client.add_photos("mine", [("cat", CAT.read_bytes())])
            services.processes["receiver edge-2"].kill()
            wait_until(lambda: not client.receivers()[1]["connected"])
            with pytest.raises(UnavailableError, match="edge-2 is down"):
                client.push(SHIPPED, receiver="edge-2")
            services.start("receiver edge-2")
            # The list makes a False result truthy, so this waits only until the receiver responds.
            predictions = [wait_until(lambda name=name: [predicts_orange_label(client, name)])[0] for name in NAMES]
            receiver_states = list_receiver_states(client)
            for process in services.processes.values():
                process.kill()
        return SimpleNamespace(state=state, predictions=predictions, receiver_states=receiver_states)

    def test_offline_receiver_installs_the_push_when_it_reconnects(self, outage):
        assert outage.predictions == [False, True]

    def test_components_survive_the_restart(self, outage):
        with start_services(outage.state) as services, create_client(services) as client:
            assert list_receiver_states(client) == outage.receiver_states

    def test_retraining_retrieval_reencodes_galleries_and_keeps_components(self, outage, tmp_path):
        model = load_model()
        model.get_task("retrieval").pooled_encoder.linear.weight.neg_()
        save_model(model, tmp_path / "retrained")
        state = shutil.copytree(outage.state, tmp_path / "state")
        settings = {"model": str(tmp_path / "retrained"), "engine": "torch"}
        with start_services(state, **settings) as services, create_client(services) as client:
            (match,) = client.infer("retrieval", image=CAT, gallery="mine")["result"]["matches"]
            assert match["score"] > 0.9
            assert list_receiver_states(client) == outage.receiver_states
