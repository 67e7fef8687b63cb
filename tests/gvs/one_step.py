"""One step of train_gvs.py's own GAN loop, on a given batch and with no run folder."""

from dataclasses import replace
from types import SimpleNamespace

from common.run import Run
from pipelines.gvs.training import Setup
from train_gvs import train_gan


class OneStep(Run):
    def batches_from(self, load, count, until=None):
        self._accumulator.split(objects=())
        self._stage_start = 0  # so that no step's operations are counted
        self._begin_step(1)
        yield 1, self.micro_batches(*self.batch)

    def save_if_due(self):
        self._end_optimizer_steps()


def gan_stepper(cfg, world, model, gen, disc, perceptual, optimizers, batch):
    """A function that takes one step."""
    cfg = replace(cfg, epochs=None, steps=10**6)  # the first step is no validation's
    run = OneStep(cfg, world, gen_optimizer=optimizers[0], disc_optimizer=optimizers[1])
    run.batch = batch
    setup = Setup(SimpleNamespace(train=()), model, perceptual, {})
    return lambda: train_gan(run, setup, gen, disc, optimizers, cfg)
