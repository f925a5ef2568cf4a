"""Running a Trainer for a few steps, and what came of it."""

import copy

import torch
import transformers
from zoo import plain

# With plain SGD at this rate, the change in a weight is its gradient.
SETTINGS = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
SETTINGS |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def make_trainer(folder, model, samples, compute_metrics=None, compute_loss_func=None, **settings):
    arguments = transformers.TrainingArguments(folder, use_cpu=model.device.type == "cpu", **SETTINGS | settings)
    functions = {"compute_metrics": compute_metrics, "compute_loss_func": compute_loss_func}
    return transformers.Trainer(model, arguments, train_dataset=samples, **functions)


def uneven_samples():
    """With 3, 9, 1 and 6 live labels, and a column that Trainer must drop."""
    samples = []
    for tokens, live in zip(plain(4, 12)["input_ids"], (3, 9, 1, 6), strict=True):
        labels = tokens.clone()
        labels[:-live] = -100
        samples.append({"input_ids": tokens, "labels": labels, "source": ["not a tensor"]})
    return samples


def update(trainer, **options):
    """The mean loss, and the change in each weight."""
    before = copy.deepcopy(trainer.model.state_dict())
    loss = trainer.train(**options).training_loss
    changes = {name: weight - before[name] for name, weight in trainer.model.state_dict().items()}
    return {"loss": torch.tensor(loss), **changes}
