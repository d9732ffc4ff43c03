"""Load YOLO exports with Ultralytics' own data set checker and loader, offline.

Ultralytics is AGPL, so it is not a dependency: run this file in another environment. It imports nothing of devit.

Usage: python benchmarks/ultralytics_check.py detect|segment EXPORT_DIRECTORY...
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def check_export(directory: Path, task: str) -> bool:
    """Load both subsets of the export in `directory` for `task`, and return whether no image or label was dropped."""
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    description = check_det_dataset(str(directory / "data.yaml"), autodownload=False)
    is_complete = True
    for subset in ("train", "val"):
        dataset = YOLODataset(img_path=description[subset], data=description, task=task, augment=False)
        object_count = sum(len(dataset[index]["cls"]) for index in range(len(dataset)))  # Decodes every image.
        label_files = list((directory / "labels" / Path(description[subset]).name).glob("*.txt"))
        line_count = sum(len(file.read_text().splitlines()) for file in label_files)
        print(
            f"{directory} {subset}: {len(dataset)} of {len(label_files)} images, {object_count} of {line_count} objects"
        )
        is_complete &= (len(dataset), object_count) == (len(label_files), line_count)
    return is_complete


def main() -> None:
    """Check each export. The exit status is 1 if Ultralytics drops anything."""
    task, *directories = sys.argv[1:]
    with TemporaryDirectory() as settings_directory:
        os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": settings_directory}
        from ultralytics import settings

        settings.update({"sync": False})  # No analytics.
        results = [check_export(Path(directory).resolve(), task) for directory in directories]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
