"""Scripts with Lightning's trainer. Each runs in a process of its own."""

import os

import lightning
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

import zwerm
from attach.regression import BATCH, CLIP, RATE, Records, Stream, Trace, network

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def module_of(library, trace, faults, interval):
    class Automatic(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            trace.epochs.append(self.current_epoch)
            return trace.train(self.net, batch["ids"], self.global_step, rate, faults)

        def configure_optimizers(self):
            sgd = torch.optim.SGD(self.parameters(), lr=RATE, momentum=0.9)
            return [sgd], [{"scheduler": ExponentialLR(sgd, 0.9), "interval": interval}]

    class Manual(Automatic):
        """Steps one layer, and then the other on a new forward pass, as a GAN does."""

        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(super().training_step(batch))
                    optimizer.step()

        def configure_optimizers(self):
            first, _, last = (layer.parameters() for layer in self.net)
            return torch.optim.SGD(first, lr=RATE), torch.optim.Adam(last, lr=0.03)

    return Automatic() if interval else Manual()


def regression(
    attach,
    faults=None,
    resume=None,
    interval="step",
    data="records",
    scaled=False,
    old_name=False,
    save_every=None,
    **settings,
):
    """Without an ``interval`` for a scheduler, there are two optimizers."""
    library, trace = pytorch_lightning if old_name else lightning, Trace()
    trace.epochs = []
    module = module_of(library, trace, faults or {}, interval)
    loader = {
        "records": lambda: DataLoader(Records(), BATCH, shuffle=True),
        "few": lambda: DataLoader(Records(40), BATCH, shuffle=True),
        "stream": lambda: DataLoader(Stream(), BATCH),
    }[data]()
    if interval:
        settings["gradient_clip_val"] = CLIP
    if scaled:
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        settings["plugins"] = MixedPrecision("16-mixed", "cpu", scaler)
    if save_every:
        settings["callbacks"] = ModelCheckpoint(
            "out", "{step}", every_n_train_steps=save_every, save_top_k=-1
        )
    if ranks := int(os.environ.get("WORLD_SIZE", "0")):
        settings |= {"strategy": "ddp", "devices": ranks}
    trainer = library.Trainer(
        **QUIET, enable_checkpointing=bool(save_every), **settings
    )
    trace.attach(trainer, attach)
    trainer.fit(module, loader, ckpt_path=resume)
    return trace.end(module, trainer.global_step)


def interrupted(error):
    """The process goes on afterwards, so only the trainer can have left the run."""
    try:
        regression({"mode": "local", "min_members": 1}, {3: error}, max_steps=9)
    except (type(error), SystemExit):
        print("raised", flush=True)
        os.read(os.pipe()[0], 1)


def refusals():
    def refusal(call):
        try:
            call()
        except zwerm.InvalidArgument as error:
            return str(error)

    def attach(strategy):
        zwerm.attach(lightning.Trainer(**QUIET, strategy=strategy, devices=2), "r")

    parallel = lightning.pytorch.strategies.ModelParallelStrategy()
    return {
        "spawn": refusal(lambda: attach("ddp_spawn")),
        "parallel": refusal(lambda: attach(parallel)),
        "endless": refusal(lambda: regression({}, data="stream", max_epochs=2)),
        "module": refusal(lambda: zwerm.attach(lightning.LightningModule(), "r")),
    }
