"""The trainer on a small image classifier, which also shows that it does not depend on detection."""

import copy
import io
import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipeline.core.errors import ConfigError
from pipeline.models.provenance import Schedule
from pipeline.training.optimization import compute_ema_decay, create_lr_scheduler, create_optimizer, update_ema
from pipeline.training.sampler import StepSampler
from pipeline.training.trainer import StepLosses, Trainer
from tests.support.detections import has_same_weights


@dataclass
class Classifier:
    network: nn.Module


class ClassificationObjective:
    """Separates bright from dark images. The loss is NaN at `nan_steps`."""

    def __init__(self, nan_steps):
        self.auxiliary_modules = nn.Module()
        self.labels = torch.arange(8) % 2
        self.images = torch.rand(8, 1, 4, 4) + self.labels[:, None, None, None]
        self.nan_steps = nan_steps

    def __len__(self):
        return len(self.labels)

    def compute_losses(self, trainer):
        indices = trainer.sampler.get_batch_indices(trainer.step)
        images = self.images[indices] * (torch.nan if trainer.step in self.nan_steps else 1)
        return StepLosses({"class": functional.cross_entropy(trainer.student.network(images), self.labels[indices])})


def create_trainer(optimizer="adamw", nan_steps=()):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(0.1), nn.Flatten(), nn.Linear(8, 2))
    schedule = Schedule(step_count=40, batch_size=4, optimizer=optimizer, learning_rate=0.05, ema_fraction=0.1)
    return Trainer(Classifier(network), ClassificationObjective(nan_steps), schedule)


def compute_expected_learning_rate(step, schedule):
    warmup = min(1, (step + 1) / (0.04 * schedule.step_count))
    return schedule.learning_rate * warmup * (0.51 + 0.49 * math.cos(math.pi * step / schedule.step_count))


def test_trainer_fits_image_classifier():
    trainer = create_trainer()
    list(trainer.run_steps())
    predictions = trainer.teacher.network(trainer.objective.images).argmax(dim=1)
    assert predictions.equal(trainer.objective.labels)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_resume_is_exact_after_skipped_steps(optimizer):
    uninterrupted = create_trainer(optimizer, nan_steps={0, 3, 12})
    checkpoint = io.BytesIO()
    for _ in uninterrupted.run_steps():
        if uninterrupted.step == 6:
            torch.save(uninterrupted.state_dict(), checkpoint)

    resumed = create_trainer(optimizer, nan_steps={0, 3, 12})
    resumed.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    assert list(resumed.run_steps()) == uninterrupted.history[6:]
    assert has_same_weights(resumed.teacher.network, uninterrupted.teacher.network)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_skipped_step_advances_only_the_learning_rate(optimizer):
    trainer = create_trainer(optimizer, nan_steps={0, 3})
    previous = copy.deepcopy(trainer.state_dict())
    for metrics in trainer.run_steps():
        state = copy.deepcopy(trainer.state_dict())
        learning_rate = state["optimizer"]["param_groups"][0]["lr"]
        assert learning_rate == compute_expected_learning_rate(trainer.step, trainer.schedule)
        if trainer.step in (1, 4):
            assert metrics == {"step": trainer.step, "not_finite": 1}
            torch.testing.assert_close(state["optimizer"]["state"], previous["optimizer"]["state"], rtol=0, atol=0)
            for name in ("student", "teacher"):
                float_keys = [key for key, tensor in state[name].items() if tensor.is_floating_point()]
                assert all(state[name][key].equal(previous[name][key]) for key in float_keys)
        previous = state


def test_only_consecutive_skipped_steps_stop_the_run():
    assert len(list(create_trainer(nan_steps={0, 1, 2, 3, 5, 6, 7, 8}).run_steps())) == 40
    with pytest.raises(ConfigError, match="not finite for 5 consecutive steps"):
        list(create_trainer(nan_steps={2, 3, 4, 5, 6}).run_steps())


@pytest.mark.parametrize("step_count", [1, 20, 240])
def test_learning_rate_is_linear_warmup_times_cosine(step_count):
    schedule = Schedule(step_count=step_count, batch_size=1, learning_rate=8e-4)
    optimizer = create_optimizer(list(nn.Linear(1, 1).parameters()), schedule)
    scheduler = create_lr_scheduler(optimizer, step_count)
    for step in range(step_count):
        assert [group["lr"] for group in optimizer.param_groups] == [compute_expected_learning_rate(step, schedule)] * 2
        optimizer.step()
        scheduler.step()


def test_ema_averages_parameters_and_batch_norm_statistics_but_not_counters():
    teacher = nn.BatchNorm2d(1)
    student = nn.BatchNorm2d(1)
    student.weight.data.fill_(3)
    student.running_mean.fill_(8)
    student.num_batches_tracked.fill_(100)
    update_ema(teacher, student, decay=0.75)
    assert teacher.weight.item() == 1.5
    assert teacher.running_mean.item() == 2
    assert teacher.num_batches_tracked.item() == 0


@pytest.mark.parametrize(("step_count", "expected_decay"), [(10_000, 0.9996), (2, 0)])
def test_ema_decay_follows_run_length(step_count, expected_decay):
    schedule = Schedule(step_count=step_count, batch_size=1, learning_rate=1, ema_fraction=0.25)
    assert compute_ema_decay(schedule) == pytest.approx(expected_decay)


def test_each_epoch_samples_each_image_once():
    sampler = StepSampler(seed=0, batch_size=2, image_count=5)
    indices = [index for step in range(5) for index in sampler.get_batch_indices(step)]
    assert sorted(indices[:5]) == sorted(indices[5:]) == list(range(5))
    assert indices[:5] != indices[5:]


def test_worker_shards_partition_the_batch():
    full_batch = StepSampler(seed=0, batch_size=5, image_count=7).get_batch_indices(1)
    shards = [StepSampler(0, 5, 7, rank, world_size=2).get_batch_indices(1) for rank in (0, 1)]
    assert shards == [full_batch[0::2], full_batch[1::2]]
