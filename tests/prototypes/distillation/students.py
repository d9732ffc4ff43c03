"""A small, untrained student for tests. It detects with the pretrained boxes and its teacher's prototypes."""

from dataclasses import replace

import numpy as np
import torch

import devit
from devit_model.backends.device import DeviceConfig
from devit_model.models.student.model import PROPOSER_PREFIX, load_adapted_proposer, load_frozen_proposer
from devit_model.state_dicts import add_key_prefix
from jobs.demo import read_sample_image
from prototypes.distillation.student_bank import create_student_bank

SIZE = 256


def write_student(teacher_file, path):
    """Write a student with small random adapters, whose thresholds accept 12 detections in the photograph of coins."""
    bank = create_student_bank(devit.load_bank(teacher_file), SIZE)
    torch.manual_seed(0)
    frozen_proposer = load_frozen_proposer(bank.model.state, DeviceConfig(torch.device("cpu"), torch.float32))
    state = load_adapted_proposer(frozen_proposer, {}, len(bank.classes)).state_dict()
    state = {key: value + 1e-3 * torch.randn_like(value) for key, value in state.items()}
    bank = replace(bank, fitted_state=add_key_prefix(PROPOSER_PREFIX, state))
    scores = devit.Detector(bank, precision="fp32").detect(read_sample_image("coins.png"), min_score=0).scores
    threshold = float(np.mean(scores[11:13]))
    replace(bank, classes=[record.model_copy(update={"threshold": threshold}) for record in bank.classes]).save(path)
    return path
