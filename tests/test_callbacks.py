"""The callbacks in a user's stock vision_learner."""

import pickletools
import zipfile
from copy import deepcopy

import pytest
import torch
from conftest import write_folder
from fastai.vision import all as vision
from torch import nn

from ltmed import LtmedError, Part
from ltmed.callbacks import GCL, DecoupledRetrain, DeferredReweight, MiSLAS, Mixup, Remix, Resample, UseLoss
from ltmed.models.heads import find_head

EVERY = [Resample, Mixup, Remix, DeferredReweight, MiSLAS, GCL, DecoupledRetrain]


def body(pretrained=False):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), {"rare": 8, "common": 72})


@pytest.fixture
def make(folder, tmp_path):
    def make(architecture=body, workers=0, **options):
        vision.set_seed(0)
        loaders = vision.ImageDataLoaders.from_folder(folder, valid_pct=0.2, seed=1, bs=16, num_workers=workers)
        learn = vision.vision_learner(loaders, architecture, pretrained=False, path=tmp_path, **options)
        return learn.remove_cb(vision.ProgressCallback)

    return make


class Spy(vision.Callback):
    """Notes each epoch's closing weights, labels and losses."""

    order, run_valid = 100, False

    def __init__(self):
        self.states, self.seen, self.values = [], [], []

    def after_loss(self):
        self.seen.append(self.y.as_subclass(torch.Tensor))
        self.values.append((self.epoch, self.pred.detach().as_subclass(torch.Tensor), self.loss.item()))

    def after_epoch(self):
        self.states.append(deepcopy(self.model.state_dict()))


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("callback", EVERY)
def test_predictions_work_after_a_fit(callback, make, folder):
    learn = make(vision.resnet18, metrics=vision.accuracy)
    learn.freeze()
    learn.fit_one_cycle(2, cbs=[callback(), vision.SaveModelCallback()])
    chances, _ = learn.get_preds()
    torch.testing.assert_close(chances.sum(1).as_subclass(torch.Tensor), torch.ones(16))
    image = learn.dls.valid.items[0]
    assert learn.predict(image)[0] == learn.dls.vocab[chances[0].argmax()]


@pytest.mark.parametrize("callback", EVERY)
@pytest.mark.parametrize("ending", [None, vision.CancelFitException, KeyboardInterrupt])
def test_the_learner_gets_its_own_training_back(callback, ending, make):
    def stop(self):
        if ending and self.epoch == 1 and self.iter == 1:
            raise ending

    learn, spy = make(), Spy()
    loss_func, loader = learn.loss_func, learn.dls.train
    try:
        learn.fit(2, cbs=[callback(), vision.Callback(after_pred=stop)])
    except KeyboardInterrupt:
        assert ending is KeyboardInterrupt
    assert learn.loss_func is loss_func and learn.dls.train is loader and loss_func.reduction == "mean"

    before = deepcopy(learn.model.state_dict())
    learn.fit(1, cbs=spy)
    assert torch.cat(spy.seen).sum() == sum(path.parent.name == "rare" for path in loader.items)
    assert spy.values[0][2] == pytest.approx(nn.functional.cross_entropy(spy.values[0][1], spy.seen[0]).item())
    assert {"0.0.weight", "0.1.weight", "0.1.running_mean"} <= changed(before, spy.states[0])


@pytest.mark.parametrize(("callback", "shifts"), [(DecoupledRetrain, False), (GCL, False), (MiSLAS, True)])
def test_the_last_fifth_trains_only_the_head(callback, shifts, make):
    learn, spy = make(), Spy()
    learn.fit_one_cycle(10, cbs=[callback(), spy])
    assert "0.1.weight" in changed(spy.states[6], spy.states[7])
    moved = changed(spy.states[7], spy.states[9])
    head = {name for name in moved if name.startswith(find_head(learn.model)[0])}
    assert any(name.endswith("weight") for name in head)
    assert all(name.endswith(("running_mean", "running_var", "num_batches_tracked")) for name in moved - head)
    assert bool(moved - head) == shifts
    assert torch.cat(spy.seen[-8:]).float().mean() > 0.35 and torch.cat(spy.seen[:-8]).float().mean() < 0.15


@pytest.mark.parametrize("workers", [0, 2])
def test_resample_balances(workers, make):
    spy = Spy()
    make(workers=workers).fit(4, cbs=[Resample(), spy])
    assert 0.4 < torch.cat(spy.seen).float().mean() < 0.6


def test_weights_start_at_their_share_of_the_fit(make):
    learn, spy = make(), Spy()
    learn.fit(5, cbs=[DeferredReweight(weights=Part("inverse_frequency")), spy])
    inverse = 1 / torch.cat(spy.seen[:4]).bincount().float()
    for labels, (epoch, logits, loss) in zip(spy.seen, spy.values, strict=True):
        expected = nn.functional.cross_entropy(logits, labels, weight=inverse if epoch == 4 else None)
        assert loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "loss_func",
    [
        vision.CrossEntropyLossFlat(weight=torch.tensor([1.0, 9.0])),
        vision.FocalLossFlat(),
        vision.LabelSmoothingCrossEntropy(),
        lambda logits, targets: nn.functional.multi_margin_loss(
            *(part.as_subclass(torch.Tensor) for part in (logits, targets))
        ),
    ],
)
def test_mixup_without_mixing_gives_the_users_loss(loss_func, make):
    spy = Spy()
    make(loss_func=loss_func).fit(1, cbs=[Mixup(alpha=0), spy])
    for labels, (_, logits, loss) in zip(spy.seen, spy.values, strict=True):
        assert loss == pytest.approx(loss_func(logits, labels).item(), rel=1e-5)


@pytest.mark.parametrize("callback", [DecoupledRetrain, GCL, MiSLAS])
def test_an_attached_callback_leaves_prediction_alone_and_fits_again(callback, make):
    learn = make(cbs=callback())
    learn.fit(2)
    before = deepcopy(learn.model.state_dict())
    learn.get_preds()
    assert not changed(before, learn.model.state_dict())
    learn.fit(2)
    assert "0.0.weight" in changed(before, learn.model.state_dict())


@pytest.mark.parametrize(
    "clash",
    [lambda: [Mixup(), MiSLAS()], lambda: [vision.MixUp(), DeferredReweight(0)], lambda: [UseLoss(Part("ldam"))]],
)
def test_callbacks_that_clash_are_refused(clash, make):
    with pytest.raises(LtmedError, match="Keep one|cosine head"):
        make().fit(2, cbs=clash())


@pytest.mark.gpu
@pytest.mark.parametrize("callback", EVERY)
def test_with_fastais_mixed_precision(callback, make):
    learn = make().to_fp16()
    before = deepcopy(learn.model.to("cuda")[1][-1].weight)
    learn.fit_one_cycle(3, cbs=callback())
    assert learn.get_preds()[0].isfinite().all()
    assert not any(torch.equal(before, weight) for weight in learn.model[1][-1].parameters())


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("callback", EVERY)
def test_export_keeps_predictions_and_no_training_item(callback, attached, make, tmp_path):
    learn = make(cbs=callback() if attached else None)
    learn.fit_one_cycle(2, cbs=None if attached else callback())
    learn.export()
    image = learn.dls.train.items[0]
    assert not [value for _, value, _ in pickled_operations(tmp_path / "export.pkl") if str(value).endswith(".png")]
    torch.testing.assert_close(
        vision.load_learner(tmp_path / "export.pkl").predict(image)[2], learn.predict(image)[2], atol=1e-3, rtol=0
    )
    learn.fit(2)


def pickled_operations(path):
    with zipfile.ZipFile(path) as archive:
        return list(
            pickletools.genops(archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl"))))
        )


@pytest.mark.parametrize("callback", [DecoupledRetrain, GCL, MiSLAS])
def test_lr_find_sweeps_the_first_stage_and_restores_the_weights(callback, make):
    learn, spy = make(cbs=callback()), Spy()
    before = [parameter.detach().cpu().clone() for parameter in learn.model.parameters()]
    with learn.added_cbs(spy):
        learn.lr_find(num_it=19, stop_div=False, show_plot=False, suggest_funcs=None)
    assert torch.cat(spy.seen).float().mean() < 0.15
    torch.testing.assert_close([parameter.cpu() for parameter in learn.model.parameters()], before, rtol=0, atol=0)


def test_fine_tune_with_a_timm_backbone_holds_the_scales_until_their_stage(make):
    learn, spy = make("resnet10t"), Spy()
    with pytest.warns(UserWarning, match="only the second stage"):
        learn.fine_tune(2, cbs=[MiSLAS(), spy])
    scales = [state[find_head(learn.model)[0] + ".scales"] for state in spy.states]
    assert torch.equal(scales[0], scales[1]) and not torch.equal(scales[1], scales[2])


def test_resuming_inside_the_second_stage_keeps_the_head(make):
    learn = make()
    before = learn.model[1][-1].weight.detach().cpu().clone()
    learn.fit(4, cbs=DecoupledRetrain(head_epochs=2, head_learning_rate=1e-6), start_epoch=3)
    torch.testing.assert_close(learn.model[1][-1].weight.cpu(), before, atol=1e-4, rtol=0)
