"""The learning-rate schedule, checkpoints and tensor cache that the training recipes share."""

import time

import torch
from torch.optim.lr_scheduler import LambdaLR

from streamguard.runtime.atomic_write import write_atomically


def create_trapezoid_schedule(optimizer, step_count, *, warm_up_steps, decay_slope, final_factor):
    """Return a scheduler with a linear warm-up, a plateau, and a linear decay to `final_factor` at the last step.

    The decay takes about the last 1 / `decay_slope` of the steps.
    """

    def compute_factor(completed_steps):
        step = min(completed_steps + 1, step_count)
        return min(1, step / warm_up_steps, decay_slope * (1 - step / step_count) + final_factor)

    return LambdaLR(optimizer, compute_factor)


def save_atomically(value, path):
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(value, file)


def load_or_compute(path, compute):
    """Return the memory-mapped tensors in `path`. If it does not exist, first save the result of `compute()` there."""
    if not path.exists():
        save_atomically(compute(), path)
    return torch.load(path, weights_only=True, mmap=True)


class Checkpoint:
    """The file from which an interrupted training run resumes."""

    def __init__(self, path, model, optimizer, scheduler):
        self.path, self._scheduler = path, scheduler
        self._components = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def save_state(self):
        save_atomically({name: component.state_dict() for name, component in self._components.items()}, self.path)

    def restore_state(self):
        """Load the saved state if there is one, and return the number of completed steps."""
        if self.path.exists():
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            for name, component in self._components.items():
                component.load_state_dict(state[name])
        return self._scheduler.last_epoch


def read_model_state(checkpoint_path):
    """Return the model's state dict from the file of a `Checkpoint`."""
    return torch.load(checkpoint_path, map_location="cpu", weights_only=True)["model"]


def print_progress(step, step_count, metrics):
    """Print the step, the CPU time and `metrics`, a dict of scalar tensors by name."""
    formatted_metrics = ", ".join(f"{name} {value.item():.3f}" for name, value in metrics.items())
    print(f"step {step} of {step_count}, {time.process_time():.0f} s: {formatted_metrics}", flush=True)
