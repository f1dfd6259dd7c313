import pytest

from longstride.train.support.errors import TrainingError
from tests.train.helpers import OWN, load


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fashion", {}, "Did you mean 'fashion-mnist'"),
        ("imagenet", {}, r"data\.path is missing.*--data"),
        ("imagenet", {"path": "."}, "must hold train/CLASS"),
        ("imagenet", {"path": ".", "imagesize": 3}, "Did you mean 'image_size'"),
        ("imagenet", {"path": ".", "image_size": 0}, r"data\.image_size is 0"),
        ("text", {"path": "."}, r"no \.txt, Parquet"),
        ("digits", {"validation": 2000}, "must leave some on both sides"),
        ("nowhere:data", {}, "Cannot import the data set 'nowhere:data'"),
        (f"{OWN}:point", {}, "Did you mean 'points'"),
        (f"{OWN}:net", {}, r"must return two data sets"),
        (f"{OWN}:points", {"test": 0}, "no test examples"),
    ],
)
def test_faulty_data_gets_a_message(tmp_path, monkeypatch, name, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TrainingError, match=message):
        load(name, **options)
