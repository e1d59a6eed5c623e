"""`semlink train` and `Trainer`, on small generated data sets."""

import json
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from semlink import Link
from semlink.errors import ConflictError
from semlink.io.tensor_file import pack_tensor_file, read_tensor_file
from semlink.layers.backbones import Backbones
from semlink.models.checkpoint import load_model
from semlink.radio.signal import Received
from semlink.serving.launcher import find_free_ports
from semlink.tasks.registry import TASKS
from semlink.training.checkpoint import TrainerState, save_training_state
from semlink.training.recipe import read_recipe
from semlink.training.trainer import Trainer
from tests.helpers.processes import build_command, run_cli

SMALL_RECIPE = """
architecture = { width = 16, heads = 1, image_layers = 1, text_layers = 1 }
tasks.image = { train = [{ source = "cifar10", batch = 2 }] }
stages = [{ name = "only", steps = 4, tasks = { image = 1 }, learning_rate = 1e-3 }]
validate_every = 2
"""
WORKER_SCRIPT = """
import os, sys
from pathlib import Path
from safetensors.torch import save_file
from semlink.training.recipe import read_recipe
from semlink.training.trainer import Trainer

recipe_path, data_directory, output_directory = sys.argv[1:]
trainer = Trainer(read_recipe(recipe_path), Path(output_directory), Path(data_directory), None)
trainer.train()
save_file(trainer.model.state_dict(), Path(output_directory) / f"rank-{os.environ['RANK']}")
"""
FORMAT_1_NAMES = {"codec": "code", "pre_filter": "before", "post_filter": "after", "encoder_adapter": "sender"}


@pytest.fixture(scope="module")
def tiny_run_directory(data_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    process = run_cli("train", "tiny", "--data", data_directory, "--out", output_directory)
    assert process.returncode == 0, process.stderr
    return output_directory


@pytest.fixture(scope="module")
def tiny_reports(tiny_run_directory):
    return [json.loads(line) for line in (tiny_run_directory / "log.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def tiny_link(tiny_run_directory):
    return Link(tiny_run_directory / "model.safetensors")


@pytest.fixture(scope="module")
def small_recipe_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "small.toml"
    path.write_text(SMALL_RECIPE)
    return path


@pytest.fixture(scope="module")
def create_small_trainer(small_recipe_path, data_directory):
    recipe = read_recipe(str(small_recipe_path))
    return lambda output_directory: Trainer(recipe, output_directory, data_directory, None)


@pytest.fixture(scope="module")
def small_run_directory(create_small_trainer, tmp_path_factory):
    """An uninterrupted single-process run."""
    return create_small_trainer(tmp_path_factory.mktemp("small")).train().parent


@pytest.fixture(scope="module")
def distributed_run_directory(small_recipe_path, data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    script_path = directory / "worker.py"
    script_path.write_text(WORKER_SCRIPT)
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={find_free_ports(1)[0]}"]
    worker_command = [script_path, small_recipe_path, data_directory, directory]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *options, *worker_command], check=True, timeout=200)
    return directory


def read_model_digest(run_directory):
    return load_model(run_directory / "model.safetensors").digest


def train_until_interrupted(trainer, completed_save_count, *, interrupt_next_save=False):
    """Interrupt `trainer` directly after `completed_save_count` saves, or at the start of the following one."""
    saved_paths = []

    def save_and_interrupt(path, checkpoint):
        if len(saved_paths) == completed_save_count:
            raise KeyboardInterrupt
        save_training_state(path, checkpoint)
        saved_paths.append(path)
        if len(saved_paths) == completed_save_count and not interrupt_next_save:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("semlink.training.checkpoint.save_training_state", save_and_interrupt)
        trainer.train()


def test_joint_stage_logs_every_loss(tiny_reports):
    _, first_joint_report, second_joint_report = tiny_reports
    expected_names = {*TASKS, "adaptation"} - {"vqa-question-only", "image-fast", "scene", "detection"}
    assert set(first_joint_report["loss"]) | set(second_joint_report["loss"]) == expected_names


def test_training_learns_sentiment(tiny_reports):
    assert tiny_reports[-1]["loss"]["sentiment"] < tiny_reports[0]["loss"]["sentiment"]
    assert tiny_reports[-1]["validation"]["sentiment accuracy at 12 dB"] == 1


def test_curves_increase_with_snr(tiny_link):
    (curves,) = tiny_link.model.curves["sentiment"]
    assert curves["values"][-1][0] < curves["values"][-1][-1]
    assert curves["values"][-1][-1] == 1


def test_trained_model_transmits_text(tiny_link):
    assert tiny_link.infer("text", "Item ü", snr_db=18)["result"]["text"] == "Item ü"


def test_samples_from_class_statistics_decode_to_their_class(tiny_link):
    task = tiny_link.model.get_task("sentiment")
    labels = torch.arange(200) % 2
    received = Received.from_noiseless(task.sample_class_symbols(task.class_means[labels]))
    predictions = task.decode(tiny_link.model.core, received, 64, ()).argmax(1)
    assert (predictions == labels).float().mean() > 0.9


def test_killed_run_resumes_to_the_same_weights(data_directory, tiny_run_directory, tmp_path):
    arguments = ("train", "tiny", "--data", data_directory, "--out", tmp_path)
    log_path = tmp_path / "log.jsonl"
    with subprocess.Popen(build_command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (log_path.exists() and "joint" in log_path.read_text()):
            time.sleep(0.01)
        process.kill()
    assert '"step": 40' not in log_path.read_text()
    assert "of stage 2" in run_cli(*arguments).stdout
    assert read_model_digest(tmp_path) == read_model_digest(tiny_run_directory)


@pytest.mark.parametrize("completed_save_count", [1, 2])
@pytest.mark.parametrize("interrupt_next_save", [False, True])
def test_resumed_run_logs_each_step_once(
    create_small_trainer, small_run_directory, tmp_path, completed_save_count, interrupt_next_save
):
    train_until_interrupted(
        create_small_trainer(tmp_path), completed_save_count, interrupt_next_save=interrupt_next_save
    )
    create_small_trainer(tmp_path).train()
    assert (tmp_path / "log.jsonl").read_text() == (small_run_directory / "log.jsonl").read_text()


def test_format_1_state_resumes_to_the_same_weights(create_small_trainer, small_run_directory, tmp_path):
    train_until_interrupted(create_small_trainer(tmp_path), completed_save_count=2)
    state_path = tmp_path / "state.safetensors"
    state, tensors, _ = read_tensor_file(state_path, TrainerState)
    state.format = 1
    state.model.format = 1
    renamed_tensors = {
        ".".join(FORMAT_1_NAMES.get(segment, segment) for segment in name.split(".")): tensor
        for name, tensor in tensors.items()
    }
    assert any(name.startswith("optimiser/tasks.image.code.before.") for name in renamed_tensors)
    state_path.write_bytes(pack_tensor_file(state, renamed_tensors))
    create_small_trainer(tmp_path).train()
    assert read_model_digest(tmp_path) == read_model_digest(small_run_directory)


def test_training_restores_the_global_rng_state(create_small_trainer, tmp_path):
    expected_state = torch.get_rng_state()
    create_small_trainer(tmp_path).train()
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_distributed_ranks_end_with_equal_weights(distributed_run_directory):
    first_weights = load_file(distributed_run_directory / "rank-0")
    second_weights = load_file(distributed_run_directory / "rank-1")
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=0)


def test_distributed_ranks_sample_different_batches(distributed_run_directory, small_run_directory):
    distributed_head = load_model(distributed_run_directory / "model.safetensors").get_task("image").codec.head
    single_process_head = load_model(small_run_directory / "model.safetensors").get_task("image").codec.head
    assert not distributed_head.weight.allclose(single_process_head.weight, rtol=0.1)


def test_only_the_main_process_logs(distributed_run_directory):
    log_lines = (distributed_run_directory / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in log_lines] == [2, 4]


def test_run_with_another_recipe_is_not_resumed(tiny_run_directory):
    recipe = read_recipe("tiny").model_copy(update={"seed": 1})
    with pytest.raises(ConflictError, match="another recipe"):
        Trainer(recipe, tiny_run_directory, None, Backbones())


@pytest.mark.parametrize(
    ("filename", "message"), [("model.safetensors", "would overwrite"), ("log.jsonl", r"log\.jsonl")]
)
def test_existing_file_without_a_checkpoint_is_rejected(create_small_trainer, tmp_path, filename, message):
    (tmp_path / filename).write_text("{}\n")
    with pytest.raises(ConflictError, match=message) as error_info:
        create_small_trainer(tmp_path)
    assert error_info.value.parameter == "output_directory"
