"""A callback's new head trains in the user's own optimiser."""

import pytest
import torch
from fastai.vision import all as vision
from timm.optim import Adan, create_optimizer_v2
from torch import nn
from torch.utils.data import TensorDataset

from ltmed.callbacks import GCL, MiSLAS, RunRecipe
from ltmed.methods.registry import METHODS


def make_learner(choose):
    torch.manual_seed(0)
    labels = (torch.arange(64) % 8 > 5).long() + (torch.arange(64) % 8 > 6)
    dataset = TensorDataset(torch.randn(64, 4) + labels[:, None], labels)
    loaders = vision.DataLoaders.from_dsets(dataset, dataset, bs=16, num_workers=0, device="cpu")
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    learn = vision.Learner(loaders, model, nn.CrossEntropyLoss(), path=".").remove_cb(vision.ProgressCallback)
    choose(learn)
    if learn.opt is None:
        learn.create_opt()
    return learn


def with_scheduler(learn):
    learn.opt = torch.optim.SGD(learn.model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(learn.opt, 0.5)
    learn.add_cb(vision.Callback(after_epoch=lambda _: scheduler.step()))


CHOICES = {
    "fastai Adam": lambda learn: None,
    "fastai ranger": lambda learn: setattr(learn, "opt_func", vision.ranger),
    "torch class": lambda learn: setattr(learn, "opt_func", torch.optim.AdamW),
    "torch built": lambda learn: setattr(learn, "opt_func", torch.optim.AdamW(learn.model.named_parameters())),
    "by hand": lambda learn: setattr(learn, "opt", torch.optim.RMSprop(learn.model.parameters())),
    "scheduler": with_scheduler,
    "Adan": lambda learn: setattr(learn, "opt", Adan(learn.model.parameters())),
}


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_new_head_trains_in_the_same_optimiser(choice, is_warm):
    learn = make_learner(CHOICES[choice])
    optimizer, heads = learn.opt, []
    if is_warm:
        learn.fit(1, 0.01)
    note = vision.Callback(before_batch=lambda _: heads.append([one.clone() for one in learn.model[2].parameters()]))
    learn.fit(2, 0.01, cbs=[RunRecipe(METHODS["cb_sigmoid"]), note])

    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    assert learn.opt is optimizer
    assert list(map(id, held)) == list(map(id, learn.model.parameters()))
    assert set(optimizer.state) <= set(held)
    assert all((first != last).all() for first, last in zip(heads[0], heads[-1], strict=True))


def test_a_scheduler_goes_on_steering_the_optimiser():
    learn = make_learner(with_scheduler)
    learn.fit(3, 0.08, cbs=RunRecipe(METHODS["cb_sigmoid"]))
    assert learn.opt.param_groups[0]["lr"] == pytest.approx(0.01)


def test_a_new_bias_stays_without_weight_decay():
    learn = make_learner(lambda learn: setattr(learn, "opt", create_optimizer_v2(learn.model, "adamw", 0.01, 0.3)))
    learn.fit(1, cbs=RunRecipe(METHODS["cb_sigmoid"]))
    decay = {parameter: group["weight_decay"] for group in learn.opt.param_groups for parameter in group["params"]}
    assert decay == {parameter: 0.3 * (parameter.ndim > 1) for parameter in learn.model.parameters()}


@pytest.mark.parametrize("callback", [GCL, MiSLAS])
@pytest.mark.parametrize("choice", ["fastai Adam", "torch class"])
def test_the_state_of_each_parameter_survives_saving(callback, choice):
    learn = make_learner(CHOICES[choice])
    learn.fit(3, 0.01, cbs=callback())
    learn.save("saved")
    learn.opt = None
    learn.load("saved", weights_only=False)
    moments = [(parameter, value) for parameter, state in learn.opt.state.items() for value in state.values()]
    shapes = [(parameter.shape, value.shape) for parameter, value in moments if getattr(value, "ndim", 0)]
    assert shapes and all(own == found for own, found in shapes)
