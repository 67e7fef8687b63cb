"""Loops as researchers write them. `python loops.py` runs each on every rank, and leaves what it saw in seen.RANK.

The three recipes are taken from docs/losses.md. The whole data set is one batch, which no number of ranks divides.
"""

import copy
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from common import Run, RunConfig, run_command
from common.errors import Failure
from common.runtime.locks import release_all
from common.runtime.sharding import whole
from models.ema import update_ema

SAMPLES = 7
STEPS = 3
RECIPES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/losses.md").read_text(), re.S)


def mlp(inputs, outputs):
    blocks = [nn.Sequential(nn.Linear(width, 5), nn.Tanh()) for width in (inputs, 5)]
    return nn.Sequential(*blocks, nn.Linear(5, outputs))


class Parts:
    """Seeded networks and data. Each optimiser notes the gradients that it steps with."""

    def __init__(self):
        torch.manual_seed(0)
        self.gradients = []
        self.net, self.gen, self.disc = mlp(3, 4), mlp(2, 3), mlp(3, 1)
        self.optimizer, self.gen_optimizer, self.disc_optimizer = map(self.sgd, (self.net, self.gen, self.disc))
        lengths = torch.tensor([0, 0, 6, 1, 2, 5, 3])  # a whole rank's or micro-batch's may be empty
        targets = torch.randint(4, (SAMPLES, 6)).masked_fill(torch.arange(6) >= lengths[:, None], -100)
        self.tokens = torch.randn(SAMPLES, 6, 3), targets
        self.views = torch.randn(SAMPLES, 3), torch.randn(SAMPLES, 3)
        self.images = torch.randn(SAMPLES, 3), torch.randn(SAMPLES, 2)
        self.points = torch.randn(SAMPLES, 3), torch.randn(SAMPLES, 4)

    def sgd(self, net):
        def note(optimizer, *_):
            parameters = optimizer.param_groups[0]["params"]
            self.gradients.append(torch.cat([whole(parameter.grad).flatten() for parameter in parameters]))

        optimizer = torch.optim.SGD(net.parameters(), 0.3, momentum=0.5)
        optimizer.register_step_pre_hook(note)
        return optimizer


def rows(tensors):
    return list(zip(*tensors, strict=True))


def recipe(number, data):
    def loop(cfg, world, parts):
        names = {"Run": Run, "torch": torch, "F": F, "cfg": cfg, "world": world, "dataset": rows(getattr(parts, data))}
        exec(RECIPES[number], names | vars(parts))

    return loop


def textbook_gan(freezes, generator_first=False):
    def loop(cfg, world, parts):
        names = ("gen", "disc", "gen_optimizer", "disc_optimizer")
        run = Run(cfg, world, **{name: getattr(parts, name) for name in names})
        gen, disc = run.data_parallel(parts.gen), run.data_parallel(parts.disc)

        def train_disc(micro_batches):
            for real, noise in micro_batches:
                run.backward(F.softplus(-disc(real)).mean() + F.softplus(disc(gen(noise).detach())).mean())
            run.step(parts.disc_optimizer)

        def train_gen(micro_batches):
            parts.disc.requires_grad_(not freezes)
            for _, noise in micro_batches:
                run.backward(F.softplus(-disc(gen(noise))).mean())
            run.step(parts.gen_optimizer)
            parts.disc.requires_grad_(True)

        for _, micro_batches in run.batches(rows(parts.images)):
            for half in (train_gen, train_disc) if generator_first else (train_disc, train_gen):
                half(micro_batches)
            run.save_if_due()

    return loop


def regression(body, **ddp_options):
    def loop(cfg, world, parts):
        run = Run(cfg, world, net=parts.net, optimizer=parts.optimizer)
        model = run.data_parallel(parts.net, **ddp_options)
        for _, micro_batches in run.batches(rows(parts.points)):
            body(run, model, micro_batches, parts)
            run.save_if_due()

    return loop


def plain(run, model, micro_batches, parts):
    for x, y in micro_batches:
        loss = F.mse_loss(model(x), y)
        run.backward(loss)
        run.log(loss=loss)
    run.step(parts.optimizer)


def listed(run, model, micro_batches, parts):
    plain(run, model, list(micro_batches), parts)


def step_inside(run, model, micro_batches, parts):
    for x, y in micro_batches:
        run.backward(F.mse_loss(model(x), y))
        run.step(parts.optimizer)


def left_early(run, model, micro_batches, parts):
    for x, y in micro_batches:
        run.backward(F.mse_loss(model(x), y))
        break
    run.step(parts.optimizer)


def pickled_gather(run, model, micro_batches, parts):
    for x, _ in micro_batches:
        run.backward(torch.cat(run.world.gather(model(x))).square().mean())


def mixed_losses(run, model, micro_batches, parts):
    for x, _ in micro_batches:
        run.backward(model(x).sum(), count=len(x))
        run.backward(model(x).mean())


def same_loss_on_all_ranks(cfg, world, parts):
    """The other way to write a contrastive loss: each rank scores the whole batch."""
    run = Run(cfg, world, net=parts.net, optimizer=parts.optimizer)
    model = run.data_parallel(parts.net)
    for _, micro_batches in run.batches(rows(parts.views)):
        for views in micro_batches:
            queries, keys = map(world.all_gather, F.normalize(model(torch.cat(views))).chunk(2))
            run.backward(F.cross_entropy(queries @ keys.T / 0.1, torch.arange(SAMPLES)))
        run.step(parts.optimizer)
        run.save_if_due()


class Queue:
    """State that differs by rank, as a memory of negatives does."""

    def __init__(self):
        self.memory = torch.zeros(2**15)  # large enough to travel by itself

    def state_dict(self):
        return {"memory": self.memory}

    def load_state_dict(self, state):
        self.memory = state["memory"]


def with_own_state(cfg, world, parts):
    """In two halves, as if killed between them. Also an average, a network of buffers, and uneven validation."""
    for steps in (1, STEPS) if cfg.seed else (STEPS,):
        fresh = Parts()
        queue, bank, ema = Queue(), nn.Module(), copy.deepcopy(fresh.net).requires_grad_(False)
        bank.register_buffer("total", torch.zeros(3))
        objects = {"net": fresh.net, "optimizer": fresh.optimizer, "ema": ema, "queue": queue, "bank": bank}
        run = Run(replace(cfg, steps=steps, seed=0, eval_every=2), world, **objects)
        model = run.data_parallel(fresh.net)
        for step, micro_batches in run.batches(rows(fresh.points)):
            for x, _ in micro_batches:
                queue.memory = queue.memory + x.sum()
                bank.total += x.sum(dim=0)
            plain(run, model, micro_batches, fresh)
            update_ema(ema, fresh.net, step, 0.5)
            if step == 2:
                outputs = world.map(lambda part, ema=ema: ema(parts.points[0][part]).sum().item(), 4, 1)
                run.log(val_sum=sum(outputs))
            run.save_if_due()
    parts.gradients = [queue.memory[:1], bank.total, *(parameter.detach() for parameter in ema.parameters())]


def bare_forward(run, model, micro_batches, parts):
    plain(run, model, micro_batches, parts)
    parts.net(parts.points[0])


LOOPS = {
    "tokens": recipe(0, "tokens"),
    "contrastive": recipe(1, "views"),
    "gan": recipe(2, "images"),
    "frozen gan": textbook_gan(freezes=True),
    "careless gan": textbook_gan(freezes=False),
    "generator first": textbook_gan(freezes=False, generator_first=True),
    "same loss on all ranks": same_loss_on_all_ranks,
    "ddp options": regression(plain, find_unused_parameters=False, bucket_cap_mb=1),
    "listed": regression(listed),
    "step inside": regression(step_inside),
    "left early": regression(left_early),
    "own state": with_own_state,
    "own state, resumed": lambda cfg, world, parts: with_own_state(replace(cfg, seed=1), world, parts),
    "bare forward": regression(bare_forward),
    "mixed losses": regression(mixed_losses),
    "pickled gather": regression(pickled_gather),
}


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    steps: int = STEPS
    global_batch: int = SAMPLES
    log_every: int = 1


def train(cfg: Config, world):
    seen = {}
    for name, loop in LOOPS.items():
        parts = Parts()
        try:
            loop(replace(cfg, run_dir=Path(name)), world, parts)
            seen[name] = parts.gradients
        except (Failure, ValueError) as error:
            seen[name] = str(error)
        release_all()
    torch.save(seen, f"seen.{world.rank}")


if __name__ == "__main__":
    run_command([train])
