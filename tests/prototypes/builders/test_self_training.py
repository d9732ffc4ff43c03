import zipfile

import pytest

import devit
from devit_model.errors import UserError
from prototypes.fitting import adapted_proposer, self_training
from prototypes.fitting.search import HyperparameterSearch
from tests.prototypes.support.factories import write_coin_examples
from tests.tools import open_sample_image

EFFORT = 0.01


@pytest.fixture(scope="module")
def example_file(tmp_path_factory):
    return write_coin_examples(tmp_path_factory.mktemp("examples"))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("collection") / "images.zip"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("damaged.png", b"not an image")
        for offset in (0, 20):
            with file.open(f"{offset}.png", "w") as member:
                open_sample_image("coins.png").crop((offset, 0, 384, 303)).save(member, "PNG")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0.5, -0.5])
def test_self_training_changes_the_bank_only_if_held_out_ap_rises(example_file, archive, gain, monkeypatch):
    class SearchWithGain(HyperparameterSearch):
        """A few steps change AP at random, so the AP after self-training is offset by `gain`."""

        def compute_ap(self, config):
            return super().compute_ap(config) + gain * (self is not searches[0])

    searches = []
    training_runs = []

    def create_search(*arguments):
        searches.append(SearchWithGain(*arguments))
        return searches[-1]

    def record_training(heads, datasets, *arguments):
        trained_heads = adapted_proposer.train_proposer(heads, datasets, *arguments)
        training_runs.append((datasets[1][1], trained_heads.components.adapted_proposer))
        return trained_heads

    monkeypatch.setattr(adapted_proposer, "_MIN_FROZEN_AP", 2)  # Always keeps the adapted proposer.
    monkeypatch.setattr(self_training, "HyperparameterSearch", create_search)
    monkeypatch.setattr(self_training, "train_proposer", record_training)
    bank = devit.build_bank(example_file, unlabeled=archive, effort=EFFORT)

    choice = bank.validation_report.choices[-1]
    assert (choice.part, choice.used) == ("self-training", gain > 0)
    assert [len(images) for images, _ in training_runs] == ([1, 1, 2] if gain > 0 else [1, 1])
    last_images, last_proposer = training_runs[-1]
    assert all(10 <= (image.labels == 0).sum() <= 26 for image in last_images)  # An image has 24 coins.
    assert all(image.boxes.min() >= 0 and 0.9 < image.boxes.max() <= 1 for image in last_images)
    assert bank.fitted_state["adapted_proposer.readout"].equal(last_proposer.readout.half()) == (gain > 0)


@pytest.mark.parametrize("options", [{"fit": False}, {"model": "fm-fsod"}])
def test_unlabeled_images_are_refused_if_nothing_would_learn_from_them(example_file, archive, options):
    with pytest.raises(UserError, match="--unlabeled is for fitting"):
        devit.build_bank(example_file, unlabeled=archive, **options)


def test_a_collection_without_readable_images_is_refused_before_the_build(example_file, tmp_path):
    (tmp_path / "damaged.png").write_bytes(b"not an image")
    with pytest.raises(UserError, match="no readable image"):
        devit.build_bank(example_file, unlabeled=tmp_path)
