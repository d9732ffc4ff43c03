"""The AP that correcting 10 and 30 images gains, if `devit review` selects them and if they are drawn at random.

Each trial splits a run's annotated images into a pool, which may be corrected, and test images, which never are. The
ground truth stands in for the person. Two results are measured: the AP on the test images after the corrections are
added to the class prototypes of the run's `--no-fit` bank, and the AP of the pool's own labels, with the human boxes.
"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import typer

from benchmarks.quality.forward_cache import enable_forward_cache
from devit_model.backends.device import DeviceConfig
from devit_model.models.encoder import ImageFeatures
from devit_model.models.factory import build_encoder, build_heads
from devit_model.ops.boxes import clip_boxes
from jobs.cli.printing import print_table
from jobs.evaluate.output import join_ground_truth
from jobs.output.directory import OutputDirectory
from jobs.output.run import HUMAN_SCORE
from jobs.review.selection import SELECTION_COLUMNS, ImageSelector
from prototypes.annotations.reading import read_annotations
from prototypes.bank.bank import load_bank
from prototypes.evaluation.metrics import compute_metrics
from prototypes.evaluation.protocols import EvaluationSample
from prototypes.support.dataset import SupportSet
from prototypes.support.features import extract_support_features
from prototypes.support.instances import InstanceFeatures
from prototypes.support.samples import ImageEncoder, make_support_samples

_COUNTS = (10, 30)
_STRATEGIES = ("review", "random")
_MEASURES = ("bank", "labels")

type _TrialResult = dict[str, float]  # AP in percent, by "MEASURE STRATEGY COUNT".


class Simulation:
    """One task, with the features of all its images in memory.

    Args:
        bank_file: A `--no-fit` bank without tiles.
        output_directory: A run of that bank.
        truth: The annotations of the run's images, beside the image files. Images without objects are omitted.
        with_heads: Whether the classifier and the box refiner run on the test images.
    """

    def __init__(self, bank_file: Path, output_directory: Path, truth: Path, with_heads: bool) -> None:
        output = OutputDirectory.open(output_directory)
        self._thresholds = output.run.thresholds
        self._class_names = list(self._thresholds)
        self._rows = pa.concat_tables(output.read_shards([*SELECTION_COLUMNS, "path"], model_only=True))
        self._ground_truth = read_annotations(truth)
        self._samples = {sample.ground_truth.name: sample for sample in join_ground_truth(output, self._ground_truth)}

        self._bank = load_bank(bank_file)
        if self._bank.fusion_config or not self._bank.instances:
            raise typer.BadParameter(f"{bank_file} is fitted, or stores no instances; build it again with --no-fit")
        model = self._bank.model
        config = replace(model.config, classify=with_heads, propagate=with_heads)
        device_config = DeviceConfig.select("fp32", "cpu")
        self._heads = build_heads(config, model.state, device_config)
        self._images = self._encode_images(build_encoder(config, model.state, device_config))

    def run_trial(self, seed: int, test_count: int) -> _TrialResult:
        """Split the images by `seed` into `test_count` test images and a pool, and measure each selection."""
        names = np.random.default_rng(seed).permutation(sorted(self._images)).tolist()
        test_names = names[:test_count]
        pool_names = names[test_count:]
        selections: dict[str, list[str]] = {"none 0": []}
        for count in _COUNTS:
            selections[f"review {count}"] = self._select_images(pool_names, count)
            selections[f"random {count}"] = pool_names[:count]
        result = {}
        for key, corrected_names in selections.items():
            result[f"bank {key}"] = self._measure_bank(corrected_names, test_names)
            result[f"labels {key}"] = self._measure_labels(corrected_names, pool_names)
        return result

    def _encode_images(self, encoder: ImageEncoder) -> dict[str, tuple[ImageFeatures, InstanceFeatures]]:
        support_set = SupportSet(self._ground_truth)
        bank_labels = torch.tensor([self._class_names.index(name) for name in support_set.classes])
        images = {}
        for index in range(len(support_set)):
            for sample, masks in make_support_samples(support_set[index], encoder, None, True, itertools.count()):
                labels = bank_labels[sample.object_labels]
                pooled = extract_support_features(sample.image_features, sample.object_boxes, labels, masks)
                instances = InstanceFeatures(torch.full_like(labels, index), labels, pooled.features, pooled.embeddings)
                images[sample.name] = (sample.image_features, instances)
        return images

    def _select_images(self, pool_names: list[str], count: int) -> list[str]:
        pool = self._rows.filter(pc.is_in(self._rows["path"], pa.array(pool_names)))
        selector = ImageSelector(self._thresholds, count, "uncertain")
        selector.add_shard(pool)
        paths = dict(zip(pool["image_id"].to_pylist(), pool["path"].to_pylist(), strict=True))
        return [paths[image_id] for image_id in selector.select_images()]

    def _measure_bank(self, corrected_names: Sequence[str], test_names: Sequence[str]) -> float:
        states = [self._bank.instances, *(self._images[name][1].get_state() for name in corrected_names)]
        instances = InstanceFeatures.from_state(
            {key: torch.cat([state[key] for state in states]) for key in states[-1]}
        )
        prototypes = instances.compute_prototypes(self._bank.prototypes)
        samples = []
        for name in test_names:
            image_features, _ = self._images[name]
            (detections,) = self._heads([image_features], prototypes)
            width, height = self._samples[name].size
            boxes = clip_boxes(detections.boxes / image_features.get_box_scale(height, width), height, width)
            rows = zip(detections.labels.tolist(), detections.scores.tolist(), boxes.tolist(), strict=True)
            candidates = [{"label": self._class_names[label], "score": score, "box": box} for label, score, box in rows]
            samples.append(replace(self._samples[name], candidates=candidates))
        return self._compute_ap(samples)

    def _measure_labels(self, corrected_names: Sequence[str], pool_names: Sequence[str]) -> float:
        samples = {name: self._samples[name] for name in pool_names}
        for name in corrected_names:
            objects = samples[name].ground_truth.objects
            human_boxes = [{"label": item.label, "score": HUMAN_SCORE, "box": item.box} for item in objects]
            samples[name] = replace(samples[name], candidates=human_boxes)
        return self._compute_ap(list(samples.values()))

    def _compute_ap(self, samples: list[EvaluationSample]) -> float:
        return 100 * compute_metrics(samples, self._ground_truth, self._thresholds, None, masks=False)["ap"]


def main(
    bank_file: Annotated[Path, typer.Argument(help="A --no-fit bank.")],
    output_directory: Annotated[Path, typer.Argument(help="A run of that bank.")],
    truth: Annotated[Path, typer.Argument(help="The run's images, with their annotations.")],
    results_file: Annotated[Path, typer.Option("--results", help="Stores each trial. Those that it has are skipped.")],
    cache_directory: Annotated[Path, typer.Option("--cache", help="Stores the encoder's forward passes.")],
    trial_count: Annotated[int, typer.Option("--trials", min=2, help="The number of random splits.")] = 20,
    test_count: Annotated[int, typer.Option("--test-images", help="The rest are the pool.")] = 25,
    with_heads: Annotated[bool, typer.Option("--heads/--no-heads", help="Run the classifier and box refiner.")] = True,
) -> None:
    """Run the missing trials, and print the mean APs, with the standard error of each paired difference."""
    settings = [str(bank_file), str(output_directory), str(truth), test_count, with_heads]
    document: dict[str, Any] = {"settings": settings, "trials": []}
    if results_file.exists():
        document = json.loads(results_file.read_text())
    if document["settings"] != settings:
        raise typer.BadParameter(f"{results_file} holds trials with other settings: {document['settings']}")
    trials: list[_TrialResult] = document["trials"]
    if len(trials) < trial_count:
        enable_forward_cache(cache_directory)
        simulation = Simulation(bank_file, output_directory, truth, with_heads)
        for seed in range(len(trials), trial_count):
            trials.append(simulation.run_trial(seed, test_count))
            results_file.write_text(json.dumps(document))

    rows = []
    for measure, count in itertools.product(_MEASURES, _COUNTS):
        review_aps, random_aps = ([trial[f"{measure} {name} {count}"] for trial in trials] for name in _STRATEGIES)
        differences = np.subtract(review_aps, random_aps).tolist()
        means = [fmean(trial[f"{measure} none 0"] for trial in trials), fmean(review_aps), fmean(random_aps)]
        difference = f"{fmean(differences):+.2f} ± {stdev(differences) / len(trials) ** 0.5:.2f}"
        rows.append([measure, str(count), *(f"{mean:.1f}" for mean in means), difference])
    print_table([f"AP in {len(trials)} trials", "Corrected", "Before", "Review", "Random", "Difference"], rows)


if __name__ == "__main__":
    typer.run(main)
