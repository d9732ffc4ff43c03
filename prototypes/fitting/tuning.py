"""The training procedure that the adapted proposer and the crop refiner share."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from devit_model.trainer import run_training_loop
from prototypes.fitting.stage import FitContext

_ADAM_BETAS = (0.9, 0.99)
_WARMUP_STEP_COUNT = 15
_DECAY_FRACTION = 0.7  # The learning rate decays linearly to 0 over this last fraction of the steps.
_MAX_GRADIENT_NORM = 1.0

# A support set with fewer instances than the reference gets (instance_count / reference) ** exponent of the steps.
_REFERENCE_INSTANCE_COUNT = 60
_MIN_INSTANCE_RATIO = 0.15
_INSTANCE_RATIO_EXPONENT = 0.7


class StepBudget:
    """The step counts of one component's training runs, which report their progress as one stage.

    Args:
        context: Provides the folds, the size of the support set, the step multiplier and the progress callback.
        stage_name: The stage's name for the progress callback.
        fold_step_count: The steps on each fold, before scaling.
        final_step_count: The steps on the whole support set, before scaling. Without folds, both counts are spent here.
    """

    def __init__(self, context: FitContext, stage_name: str, fold_step_count: int, final_step_count: int) -> None:
        instance_ratio = max(len(context.instances.labels) / _REFERENCE_INSTANCE_COUNT, _MIN_INSTANCE_RATIO)
        scale = context.step_multiplier * min(instance_ratio**_INSTANCE_RATIO_EXPONENT, 1)
        self.fold_step_count = max(1, round(fold_step_count * scale))
        self.final_step_count = max(1, round(final_step_count * scale))
        if not context.folds:
            self.final_step_count += self.fold_step_count
        self._total_step_count = len(context.folds) * self.fold_step_count + self.final_step_count
        self._completed_step_counts = itertools.count(1)
        self._stage_name = stage_name
        self._progress = context.progress

    def report_step(self) -> None:
        """Report one more completed step."""
        self._progress(self._stage_name, next(self._completed_step_counts), self._total_step_count)


@contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Seed torch's CPU generator with 0, so that fitting is reproducible, and restore its state afterward."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def train_copy[ModuleT: nn.Module](
    initial_module: ModuleT,
    compute_loss: Callable[[ModuleT], Tensor],
    learning_rates: Mapping[str, float],
    step_count: int,
    on_step_end: Callable[[], None],
) -> ModuleT:
    """Train a copy of a module with Adam, linear warmup and linear decay. A step with non-finite gradients is skipped.

    Args:
        initial_module: The module to start from. It is not modified.
        compute_loss: Samples a batch, and returns the given module's loss on it.
        learning_rates: The peak learning rate of each direct child or parameter of the module, by name.
        step_count: The number of optimizer steps.
        on_step_end: Called after each step.

    Returns:
        The trained copy.
    """
    module = copy.deepcopy(initial_module)
    optimizer = create_optimizer(module, learning_rates)
    train_module(
        module,
        optimizer,
        range(step_count),
        compute_loss=lambda step: compute_loss(module),
        get_completed_fraction=lambda step: step / step_count,
        on_step_end=lambda step: on_step_end(),
    )
    return module


def create_optimizer(module: nn.Module, learning_rates: Mapping[str, float]) -> torch.optim.Adam:
    """Create Adam with the peak `learning_rates` of each direct child or parameter of `module`, by name."""
    parameters_by_rate: dict[float, list[nn.Parameter]] = defaultdict(list)
    for name, parameter in module.named_parameters():
        parameters_by_rate[learning_rates[name.partition(".")[0]]].append(parameter)
    groups = [{"params": parameters, "lr": rate, "peak_lr": rate} for rate, parameters in parameters_by_rate.items()]
    return torch.optim.Adam(groups, betas=_ADAM_BETAS, fused=True)


def train_module(
    module: nn.Module,
    optimizer: torch.optim.Optimizer,
    steps: Iterable[int],
    *,
    compute_loss: Callable[[int], Tensor],
    get_completed_fraction: Callable[[int], float],
    on_step_end: Callable[[int], None],
) -> None:
    """Train a module in place, with linear warmup and decay. In a process group, gradients are averaged over the ranks.

    Args:
        module: The module to train.
        optimizer: The result of `create_optimizer` for it.
        steps: The step indices. The callbacks receive the current one.
        compute_loss: Samples a batch, and returns its loss.
        get_completed_fraction: Returns the fraction of the run that precedes the step.
        on_step_end: Called after each step.
    """

    def get_learning_rates(step: int) -> list[float]:
        factor = min((step + 1) / _WARMUP_STEP_COUNT, 1, (1 - get_completed_fraction(step)) / _DECAY_FRACTION)
        return [group["peak_lr"] * factor for group in optimizer.param_groups]

    run_training_loop(
        module,
        optimizer,
        steps,
        schedule=get_learning_rates,
        compute_losses=lambda step: [{"loss": compute_loss(step)}],
        max_gradient_norm=_MAX_GRADIENT_NORM,
        on_non_finite="skip",
        average_gradients=torch.distributed.is_initialized(),
        on_step_end=lambda step, losses: on_step_end(step),
    )


def average_weights[ModuleT: nn.Module](modules: Sequence[ModuleT]) -> ModuleT:
    """Return a module with the mean weights of `modules`.

    The mean retains much of what each has learned, provided that they were trained briefly from one initialization.
    """
    states = [module.state_dict() for module in modules]
    mean_module = copy.deepcopy(modules[0])
    mean_module.load_state_dict({key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]})
    return mean_module
