"""What the fitting stages of a `devit_owl` bank share: their inputs, and the state that each passes to the next."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from devit_model.models.devit_owl.fitted.heads import FittedHeads
from prototypes.bank.schema import ComponentChoice
from prototypes.fitting.search import HeldOutCandidates
from prototypes.progress import ProgressCallback
from prototypes.support.instances import InstanceFeatures
from prototypes.support.samples import SupportSample
from prototypes.validation.folds import Fold


@dataclass(frozen=True)
class FitContext:
    """The inputs that no stage replaces."""

    unfitted_heads: FittedHeads  # With the prototypes of the whole support set, and no components.
    samples: dict[int, SupportSample]  # By key, with only the annotated boxes.
    instances: InstanceFeatures
    folds: Sequence[Fold]  # Two, or none if nothing can be held out.
    step_multiplier: float  # Scales the number of training steps.
    progress: ProgressCallback
    unlabeled_images: Sequence[Tensor] = ()  # uint8 [3, height, width] on the CPU: images or tiles, for self-training
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    @property
    def class_count(self) -> int:
        """The number of classes in the bank."""
        return len(self.unfitted_heads.prototypes.classes)


@dataclass(frozen=True)
class FitState:
    """The result of the stages so far."""

    heads: FittedHeads  # Fitted on the whole support set.
    training_samples: dict[int, SupportSample]  # By key, with ignore regions on probable unannotated objects.
    held_out: Sequence[HeldOutCandidates] = ()  # The cross-validation candidates of all folds.
    choices: Sequence[ComponentChoice] = ()
