import datasets
import pytest

from semlink.data.dataset import DatasetSpec


@pytest.fixture(scope="session")
def write_dataset(tmp_path_factory):
    """A function that writes its keyword arguments as the columns of a new data set, and returns its spec."""

    def write_columns(**columns):
        path = tmp_path_factory.mktemp("dataset") / "rows.parquet"
        datasets.Dataset.from_dict(columns).to_parquet(path)
        return DatasetSpec(source=str(path))

    return write_columns
