import pytest

from semlink.data.dataset import DatasetSpec
from semlink.evaluation.experiment import Experiment
from semlink.radio.settings import ChannelSettings
from semlink.settings import read_settings


@pytest.fixture(scope="session")
def run_experiment(link, data_directory):
    """Return a function that evaluates comma-separated schemes on a data set's name or path, with one draw."""

    def run(task_name, source, schemes, snrs_db, *, output_directory=None, channel_fields=None, **fields):
        experiment = Experiment(
            task_name,
            DatasetSpec(source=str(data_directory / source)),
            [ChannelSettings(snr_db=snr_db, **(channel_fields or {})) for snr_db in snrs_db],
            scheme_names=schemes.split(","),
            **{"draw_count": 1, **fields},
        )
        backbones = link.transmitter.backbones
        return experiment.run(link.receiver, backbones, read_settings(), output_directory=output_directory)

    return run
