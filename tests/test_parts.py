"""Properties of losses, samplers, augmentation and metrics."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import functional

from ltmed import LtmedError
from ltmed.augment import AUGMENTATIONS, Augmentation
from ltmed.evaluate.metrics import all_scores, group_scores
from ltmed.losses.focal import Focal
from ltmed.losses.objective import objective
from ltmed.mixing import MixedLabels
from ltmed.optimizers import switch_epoch
from ltmed.randaugment import OPERATIONS, RandAugmenter
from ltmed.recipe import PARTS, Part

class_counts = st.one_of(
    st.lists(st.sampled_from([0, 1]) | st.integers(2, 200_000), min_size=2, max_size=12).filter(any),
    st.just([1 + number**2 // 100 for number in range(1000)]),
).map(torch.tensor)
every_loss = pytest.mark.parametrize("name", PARTS["loss"])
pytestmark = pytest.mark.filterwarnings("ignore:A class has no training image", "ignore:No class is below")


def build(name, counts):
    labels = torch.zeros(3, len(counts))
    return Part(name).build(class_counts=counts, known_counts=counts.max() * 2 + 1, labels=labels)


def batch(loss, classes, scale=3.0, rows=7):
    """Logits, labels and the features of a loss that needs them."""
    torch.manual_seed(classes)
    targets = torch.randint(-1, 2, (rows, classes)) if loss.task == "multi-label" else torch.randint(classes, (rows,))
    return scale * torch.randn(rows, classes), targets, scale * torch.rand(rows, 5) if loss.needs_features else None


@every_loss
@settings(max_examples=25)
@given(
    class_counts,
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    st.sampled_from([1, 30, 5000]),
    st.sampled_from([1, 7]),
)
def test_loss_and_gradient_are_finite(name, counts, dtype, scale, rows):
    logits, targets, features = batch(loss := build(name, counts), len(counts), scale, rows)
    inputs = [part.to(dtype).requires_grad_() for part in (logits, features) if part is not None]
    weights = Part("inverse_frequency").build(class_counts=counts) if targets.ndim == 1 else None
    mixed = MixedLabels(targets.flip(0), 0.3) if features is None else None
    value = objective(loss, inputs[0], targets, weights, mixed, *inputs[1:])
    value.backward()
    assert value.isfinite() and all(part.grad.isfinite().all() for part in inputs if part.grad is not None)


def test_focal_survives_a_saturated_row():
    logits = torch.tensor([[30.0, -30.0]], dtype=torch.float16, requires_grad=True)
    value = Focal(gamma=0.5)(logits, torch.tensor([0]))
    value.sum().backward()
    assert value.item() == 0 and logits.grad.isfinite().all()


@every_loss
@settings(max_examples=15)
@given(class_counts)
def test_the_order_of_classes_does_not_matter(name, counts):
    order = torch.randperm(len(counts), generator=torch.Generator().manual_seed(0))
    plain, shuffled = (build(name, part).train(name not in ("gcl", "eql", "seql")) for part in (counts, counts[order]))
    logits, targets, features = batch(plain, len(counts))
    moved = order.argsort()[targets] if targets.ndim == 1 else targets[:, order]
    expected = objective(plain, logits, targets, features=features)
    torch.testing.assert_close(
        objective(shuffled, logits[:, order], moved, features=features), expected, rtol=1e-4, atol=1e-5
    )


@every_loss
@settings(max_examples=15)
@given(class_counts, st.floats(0, 1))
def test_mixing_blends_two_losses_or_is_refused(name, counts, share):
    logits, targets, features = batch(loss := build(name, counts).eval(), len(counts))
    mixed = MixedLabels(targets.roll(1, 0), 1.0 if name == "lade" else share)  # LADE's term is not a sum over images.
    if loss.needs_features:
        with pytest.raises(LtmedError, match="cannot take mixed"):
            objective(loss, logits, targets, mixed=mixed, features=features)
        return
    expected = mixed.share * objective(loss, logits, targets) + (1 - mixed.share) * objective(
        loss, logits, mixed.partners
    )
    torch.testing.assert_close(objective(loss, logits, targets, mixed=mixed), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in PARTS["sampler"] if name not in ("kept", "held_out")])
@settings(max_examples=10)
@given(class_counts)
def test_every_sampler_draws_as_it_says_in_a_plain_loader(name, counts):
    torch.manual_seed(0)
    counts = counts.clamp(max=3000 // len(counts))
    labels = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    sampler = Part(name).build(labels=labels, class_counts=counts, epochs=1)
    (first,) = DataLoader(labels, batch_size=len(sampler), sampler=sampler)
    drawn = torch.cat([labels[sampler.indices()] for _ in range(1 + 2000 // len(first))]).bincount(
        minlength=len(counts)
    )
    assert len(first) == len(sampler) and not drawn[counts == 0].any()
    assert (drawn / drawn.sum() - sampler.class_probabilities()).abs().max() < 0.05


def test_an_absent_class_gets_no_probability_afterwards():
    (head := Part("adjusted").build(previous=torch.nn.Linear(2, 3))).count(torch.tensor([5, 0, 1]))
    assert head(torch.ones(2)).softmax(0)[1] == 0


@pytest.mark.parametrize("name", ["brightness", "colour", "contrast", "sharpness", "rotate"])
def test_randaugment_has_torchvisions_strengths(name):
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(torch.rand(1, 3, 4, 4), (24, 24), mode="bilinear")
    ours = RandAugmenter(magnitude=15).apply(images, torch.tensor([OPERATIONS.index(name)]), torch.ones(1))
    if name == "rotate":
        theirs = functional.rotate(images, 15, functional.InterpolationMode.BILINEAR)
    else:
        theirs = getattr(functional, f"adjust_{name.replace('colour', 'saturation')}")(images, 1.45)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_gcl_noise_has_a_third_as_its_deviation_and_spares_the_head():
    torch.manual_seed(0)
    loss = Part("gcl", scale=30.0, noise_scale=0.5).build(class_counts=torch.tensor([1, 100]))
    shifts = loss.prepare(torch.zeros(100_000, 2))
    assert shifts[:, 1].eq(0).all() and shifts[:, 0].min() == -15
    assert shifts[:, 0].mean().item() == pytest.approx(-15 * (2 / np.pi) ** 0.5 / 3, rel=0.01)


@given(st.lists(st.integers(1, 3000), min_size=2, max_size=8))
def test_balanced_draws_are_even(counts):
    torch.manual_seed(0)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    sampler = Part("class_balanced").build(labels=labels)
    drawn = torch.cat([labels[sampler.indices()] for _ in range(1 + 5000 // len(labels))])
    assert (drawn.bincount() / len(drawn) - 1 / len(counts)).abs().max() < 0.04


@pytest.mark.parametrize(("epochs", "switch"), [(1, 0), (2, 1), (5, 4), (10, 8), (200, 160)])
def test_a_deferred_switch_always_fires(epochs, switch):
    assert switch_epoch(0.8, epochs) == switch


@given(st.sampled_from(["standard", "monica", "cifar"]), st.sampled_from([1, 3]), st.integers(8, 40))
def test_each_image_gets_its_own_draw(name, channels, size):
    torch.manual_seed(0)
    views = AUGMENTATIONS[name](torch.rand(1, channels, 16, 16).expand(6, -1, -1, -1), size)
    assert views.shape == (6, channels, size, size) and views.min() >= 0 and views.max() <= 1 + 1e-6
    assert len(views.flatten(1).unique(dim=0)) == 6


@pytest.mark.parametrize(
    ("flips", "axes"), [("none", [()]), ("h", [(), (2,)]), ("v", [(), (1,)]), ("hv", [(), (1,), (2,), (1, 2)])]
)
def test_only_the_allowed_flips_happen(flips, axes):
    torch.manual_seed(0)
    image = torch.rand(3, 8, 8)
    views = Augmentation(flips=flips)(image.expand(64, -1, -1, -1), 8)
    matches = torch.stack([(views - image.flip(axis)).abs().amax((1, 2, 3)) < 1e-5 for axis in axes])
    assert matches.any(0).all() and matches.any(1).all()


def test_hue_keeps_grey_and_mean_brightness():
    torch.manual_seed(0)
    colours = 0.4 + 0.2 * torch.rand(8, 3, 4, 4)
    colours[:4] = colours[:4, :1]
    turned = Augmentation(hue=0.5)(colours, 4)
    torch.testing.assert_close(turned[:4], colours[:4])
    torch.testing.assert_close(turned.mean(1), colours.mean(1))
    assert not torch.allclose(turned[4:], colours[4:], atol=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=60))
def test_balanced_accuracy_equals_scikit_learns(pairs):
    labels, predictions = np.array(pairs).T
    scores = all_scores(labels, predictions, np.array([0, 0, 1, 1, 2, 2]))
    assert scores["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(labels, predictions))


def test_avg_is_the_mean_of_groups_not_of_classes():
    scores = group_scores(np.array([90, 60, 60, np.nan, 60, 30]), np.array([0, 1, 1, 1, 1, 2]))
    assert scores == {"head": 90, "medium": 60, "tail": 30, "avg": 60}
    assert group_scores(np.array([90.0, 30, 30]), np.array([0, 2, 2]))["avg"] == 60


@pytest.mark.parametrize("name", ["pml", "dro_lt", "range"])
def test_feature_losses_keep_their_precision_under_autocast(name):
    values = []
    for is_narrow in (False, True):
        torch.manual_seed(0)
        loss, batch = build(name, torch.tensor([9, 1])), (torch.randn(64, 2), torch.arange(64) % 2)
        with torch.autocast("cpu", torch.float16, enabled=is_narrow):
            values.append([objective(loss, *batch, features=3 * torch.rand(64, 512)) for _ in range(3)])
    torch.testing.assert_close(values[1], values[0])
