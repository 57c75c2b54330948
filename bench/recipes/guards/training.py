"""The resumable training loop of both guard recipes."""

import numpy as np

from streamguard.runtime.atomic_write import write_atomically

CHECKPOINT_INTERVAL = 40


def run_training(trainer, step_count, checkpoint_path):
    """Train until `step_count`, from `checkpoint_path` if it exists. Yield a progress line before each checkpoint."""
    if checkpoint_path.exists():
        with np.load(checkpoint_path) as state:
            trainer.load_state_dict(state)
    while trainer.completed_steps < step_count:
        trainer.step()
        if trainer.completed_steps % CHECKPOINT_INTERVAL == 0 or trainer.completed_steps == step_count:
            yield f"step {trainer.completed_steps} of {step_count}"
            with write_atomically(checkpoint_path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, **trainer.state_dict())
