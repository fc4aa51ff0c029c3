"""Each method differs from plain training in the way that its paper claims, on the runs of the common test."""

from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from conftest import LONGER, differing, split_images, stages
from torch.nn.functional import cross_entropy, normalize

import ltmed
from ltmed.callbacks import base
from ltmed.methods.registry import METHODS, select_methods
from ltmed.recipe import BOTH_TASKS

CLAIMS = {}
INDICES = torch.arange(0, 192, 6)
RAREST, COMMONEST = 0, 1


def claim(*methods):
    def register(check):
        CLAIMS.update({method: [*CLAIMS.get(method, []), check] for method in methods})
        return check

    return register


class Evidence:
    """A method's run in the study of all methods."""

    def __init__(self, method, request):
        is_single = "single-label" in METHODS[method].tasks
        self.study = request.getfixturevalue("every" if is_single else "findings_study")
        self.data = request.getfixturevalue("pooled" if is_single else "findings")
        self.method, self.stages = method, stages(self.study, method)

    def scheme(self, name, position=0):
        return self.study.schemes[name][position].train()

    def lean(self, method):
        """How much more probable the rarest class is made than the commonest, in units of the logits' spread."""
        logits = self.study.predictions(method)["test_logits"]
        return (logits[:, RAREST] - logits[:, COMMONEST]).mean() / logits.std(1).mean()

    def last_epoch(self):
        return self.calls()[-15:]

    def calls(self):
        """The arguments of the objective in each step, from a run of its own."""
        calls, objective = [], base.objective
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(base, "objective", lambda **given: calls.append(given) or objective(**given))
            # A sampler alone leaves the objective to the Learner's loss, where it would not be seen.
            is_sampler = METHODS[self.method].family == "sampling"
            ltmed.fit(self.data, f"{self.method}:loss=cross_entropy" if is_sampler else self.method, **LONGER)
        return calls


@contextmanager
def setting(holder, **values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setattr(holder, name, value)
        yield


def step(scheme, epoch=4):
    """The loss and the gradients of one step, with fixed draws and on a scheme that is left as it was."""
    state = deepcopy(scheme.state_dict())
    torch.manual_seed(0)
    scheme._queues.clear()
    scheme.start_epoch(epoch, 5)
    loss, named = scheme(INDICES), dict(scheme.named_parameters())
    gradients = torch.autograd.grad(loss, list(named.values()), allow_unused=True, materialize_grads=True)
    scheme.load_state_dict(state)
    return loss.item(), dict(zip(named, gradients, strict=True))


def learning(gradients, prefix=""):
    return any(gradient.any() for name, gradient in gradients.items() if prefix in name)


def seen_by(scheme, epoch=4):
    """The images that the encoder gets in one step, and the labels that the objective gets."""
    images, labels, objective = [], [], scheme.context.objective
    with (
        scheme.encoder.register_forward_pre_hook(lambda _, inputs: images.append(inputs[0])),
        setting(
            scheme.context,
            objective=lambda logits, targets, **rest: labels.append(targets) or objective(logits, targets, **rest),
        ),
    ):
        step(scheme, epoch)
    return images, labels


@claim("reweight", "weighted_softmax", "cb_softmax", "cb_sigmoid", "cb_focal", "balanced_softmax")
@claim("lade", "vs", "eql", "seql", "seesaw")
@claim("mislas", "crt", "logit_adjust_posthoc")
@claim("balms", "sade", "pt_bagging", "smdragon", "paco")
def rare_classes_gain_probability(run):
    assert run.lean(run.method) > run.lean("erm") + 0.1


@claim("lws", "disalign")
def rebalancing_shifts_probability_to_the_tail(run):
    """A few scales move little in so few steps, so the rival is the same head, trained without rebalancing."""
    first, second = METHODS[run.method].stages
    rival = ltmed.Recipe("rival", (first, replace(second, sampler=None, weights=None)))
    images, odds = split_images(run.data, "test"), []
    for model in (run.study.model(run.method), ltmed.fit(run.data, rival, **LONGER)):
        chances = model.chances(model.logits(images)).mean(0)
        odds.append(chances[RAREST] / chances[COMMONEST])
    assert odds[0] > 1.01 * odds[1]


@claim("resample", "sqrt", "oversample", "undersample", "progressive", "drs", "difficulty")
def rare_images_are_drawn_more(run):
    drawn = torch.cat([call["targets"] for call in run.last_epoch()])
    assert (drawn == RAREST).float().mean() > 2 * run.data.counts()[RAREST] / run.data.counts().sum()


@claim("drw", "ldam_drw", "remix_drw", "ride", "elf", "rsg", "metasaug")
def class_weights_act_at_the_end(run):
    weights = run.last_epoch()[-1]["weights"]
    assert weights[RAREST] > 15 * weights[COMMONEST]


@claim("mixup", "remix", "remix_drw", "cutmix", "manifold_mixup", "mixsmote")
def labels_are_mixed(run):
    calls = run.last_epoch()
    shares = torch.cat([torch.as_tensor(call["mixed"].share).expand(16) for call in calls])
    own, partners = (
        torch.cat([call["targets"] for call in calls]),
        torch.cat([call["mixed"].partners for call in calls]),
    )
    rare_share = (shares * (own != COMMONEST) + (1 - shares) * (partners != COMMONEST)).mean() - (
        own != COMMONEST
    ).float().mean()
    assert ((shares > 0) & (shares < 1) & (own != partners)).any()
    assert (rare_share > 0.01) == (run.method in ("remix", "remix_drw", "mixsmote"))


@claim("ldam", "ldam_drw", "gcl", "focal", "pml", "range", "ib")
def the_loss_departs_from_cross_entropy_as_designed(run):
    call = run.last_epoch()[-1]
    plain = cross_entropy(call["logits"], call["targets"], reduction="none")
    ratio = call["loss"].eval()(call["logits"], call["targets"], call["features"]) / plain
    if run.method in ("focal", "gcl"):  # Easy images are discounted most.
        assert ratio.max() < 1 if run.method == "focal" else call["loss"].clouds.argmax() == RAREST
    elif run.method == "ib":
        errors = 1 - call["logits"].softmax(1).gather(1, call["targets"][:, None])[:, 0]
        weights, is_common = ratio * errors * call["features"].abs().sum(1), call["targets"] == COMMONEST
        assert weights[~is_common].min() > 2 * weights[is_common].max()  # Once the influence is multiplied back.
    else:
        assert ratio.min() > 1


@claim("cosine", "tau_norm", "wvn_rs", "maxnorm", "gistnet")
def weight_norms_are_controlled(run):
    norms, counts = (
        torch.tensor(run.study.predictions(run.method)["class_weights"]).norm(dim=1),
        torch.tensor(run.data.counts()),
    )
    if run.method == "maxnorm":
        first = run.stages[0].tensors("head")["weight"].norm(dim=1)
        assert norms.max() <= torch.lerp(first.min(), first.max(), 0.1) + 1e-6
        assert first.mean() < stages(run.study, "erm")[0].tensors("head")["weight"].norm(dim=1).mean()
    else:
        torch.testing.assert_close(
            norms / norms[COMMONEST], (counts.max() / counts) ** (0.1 if run.method == "wvn_rs" else 0)
        )


@claim("ncm", "knn")
def the_head_is_made_of_the_training_features(run):
    head, features = run.stages[1].tensors("head"), run.stages[0].tensors("features")["train"]
    rarest = normalize(features - head.get("centre", 0))[run.data.labels("train") == RAREST].mean(0)
    torch.testing.assert_close(head["means"][RAREST], rarest)


@claim("tde")
def the_common_direction_is_the_mean_feature(run):
    mean = run.stages[0].tensors("features")["train"].mean(0)
    assert torch.cosine_similarity(run.stages[0].tensors("head")["direction"], mean, dim=0) > 0.95


@claim("randaugment")
def training_images_are_harder(run):
    assert run.study.history(run.method)["loss"].mean() > run.study.history("erm")["loss"].mean() + 0.03


@claim("sam")
def every_batch_is_passed_twice_and_counted_once(run):
    assert [call.get("is_repeat") for call in run.last_epoch()] == [True] * 15
    assert run.stages[0].tensors("backbone")["bn1.num_batches_tracked"] == 15 * run.stages[0].facts["chosen_epoch"]


@claim("dro_lt")
def the_features_move_under_a_fixed_head(run):
    first, second, _ = run.stages
    assert [call["loss"].radii.max() for call in run.calls() if "loss" in call and call["features"] is not None][
        -1
    ] < 0.99
    assert not differing(first.tensors("head"), second.tensors("head"))
    assert "conv1.weight" in differing(first.tensors("backbone"), second.tensors("backbone"))


@claim("weighted_bce", "focal_bce", "asl", "db")
def easy_negatives_weigh_less(run):
    assert (
        run.study.predictions(run.method)["test_logits"].mean()
        > run.study.predictions("erm")["test_logits"].mean() + 0.2
    )


# The option that switches each mechanism off, and whether the mechanism adds to the loss.
SWITCHES = {
    "ride": ("ride", 0, {"diversity": 0}, False),
    "ride_distilled": ("ride", 2, {"teacher_temperature": None}, True),
    "aux_rotation": ("aux_rotation", 0, {"rotation_weight": 0}, True),
    "dual_consistency": ("dual_consistency", 0, {"consistency": 0}, True),
    "elf": ("elf", 0, {"threshold": 1}, False),
    "oltr": ("oltr", 0, {"centroid_weight": 0}, True),
    "rsg": ("rsg", 0, {"variety_weight": 0}, True),
    "metasaug": ("metasaug", 0, {"strength": 0}, True),
    "cbd": ("cbd", 0, {"beta": 0}, True),
    "cbd_ensemble": ("cbd", 1, {"beta": 0}, True),
    "alternate_sampling": ("pseudo_label", 1, {"consistency": 0}, True),
    "crest": ("crest", 2, {"threshold": 1.1}, True),
    "kcl": ("kcl", 0, {"k": 0}, None),
    "paco": ("paco", 0, {"alpha": 0}, True),
}


@claim(*SWITCHES)
def switching_it_off_changes_what_is_learnt(run):
    name, position, off, adds = SWITCHES[run.method]
    (loss, gradients), scheme = step(run.scheme(name, position)), run.scheme(name, position)
    with setting(scheme, **off):
        plain_loss, plain_gradients = step(scheme)
    assert differing(gradients, plain_gradients) and abs(loss - plain_loss) > 1e-4 and adds in (None, loss > plain_loss)


@claim("balms")
def the_sampler_learns(run):
    sampler = run.scheme("balms").sampler
    assert (sampler.rates - type(sampler)(sampler.labels).rates).abs().mean() > 0.01


@claim("bbn")
def the_reversed_branch_learns_late(run):
    scheme = run.scheme("bbn")
    assert not learning(step(scheme, 0)[1], "copies.1") and learning(step(scheme, 4)[1], "copies.1")
    assert (scheme.labels(scheme.draw(scheme.reversed, 200)) == RAREST).float().mean() > 0.5


@claim("aux_rotation")
def a_third_of_the_images_is_turned(run):
    (images,), _ = seen_by(run.scheme("aux_rotation"))
    assert torch.equal(images[72:80], images[40:48].rot90(1, (2, 3))) and torch.equal(images[64:72], images[32:40])


@claim("ride_routed", "sade_aggregated", "smdragon")
def only_the_small_new_part_trains(run):
    first, second = (stage.tensors("head") for stage in run.stages)
    second = {name.removeprefix("inner."): value for name, value in second.items()}
    assert differing(first, second) == ({"votes"} if run.method == "sade_aggregated" else set())
    assert run.stages[1].facts["backbone_stage"] == run.stages[0].folder.name
    if run.method == "sade_aggregated":
        assert second["votes"].softmax(0).max() > 0.6
    if run.method == "ride_routed":
        assert learning(step(run.scheme("routing"))[1], "routers")


@claim("ride_distilled")
def six_experts_teach_three(run):
    assert [stage.facts["features"] for stage in run.stages] == [6 * 64, 3 * 64]


@claim("sade")
def the_experts_lean_ever_more_to_the_tail(run):
    each = run.scheme("sade").head.each(run.stages[0].tensors("features")["test"])
    assert ((each[..., RAREST] - each[..., COMMONEST]).mean(1).diff() > 1).all()


@claim("sade_aggregated")
def the_votes_follow_the_pool(run):
    scheme = run.scheme("aggregation")
    with setting(scheme.head, votes=torch.nn.Parameter(torch.zeros(3))):
        for label, expert in {COMMONEST: 0, RAREST: 2}.items():
            with setting(scheme, unlabelled=(scheme.context.labels == label).nonzero()[:, 0]):
                torch.manual_seed(0)
                assert torch.autograd.grad(scheme(torch.arange(512)), scheme.head.votes)[0].argmin() == expert


@claim("pt_bagging")
def each_member_sees_its_own_bag(run):
    scheme = run.scheme("bagging")
    first, second, _ = (copy.conv1.weight.flatten() for copy in scheme.encoder.backbone.inner.copies)
    assert torch.cosine_similarity(first, second, dim=0) < 0.5  # From scratch, each has its own start.
    assert len({tuple(bag.unique().tolist()) for bag in scheme.bags}) == 3 and len(seen_by(scheme)[0][0]) == 3 * len(
        INDICES
    )


@claim("lfme", "rskd")
def specialists_keep_to_their_classes_and_teach(run):
    teachers, student = run.scheme("specialists"), run.scheme(run.method)
    slopes = teachers.head.slices(step(teachers)[1]["head.weight"]).any(2)
    assert slopes.any() and not (slopes & (teachers.head.owners != torch.arange(3)[:, None])).any()
    with setting(student.context, validation_logits=None):
        losses = [(student.weights.fill_(weight), step(student)[0])[1] for weight in (0, 1)]
    assert losses[1] > losses[0] + 1e-4
    with setting(student.context, validation_logits=run.stages[0].tensors("logits")["val"]):
        student.start_epoch(1, 5)
        assert run.method == "lfme" or not student.weights.any()  # A student that equals its teachers drops them.


@claim("hkgl")
def parents_and_both_teachers_count(run):
    first, student = run.scheme("hierarchical"), run.scheme("hkgl")
    with setting(first.context, objective=lambda *_: 0), setting(student.context, objective=lambda *_: 0):
        assert learning(step(first)[1], "head")
        for off, head_learns in [("logit_weight", False), ("feature_weight", True)]:
            with setting(student, **{off: 0}):
                assert learning(gradients := step(student)[1], "encoder") and learning(gradients, "head") == head_learns


@claim("ssd")
def each_head_has_its_own_teacher(run):
    for name, learner in [("ssd", "head.weight"), ("guided_moco", "projector.0.weight")]:
        with setting(run.scheme(name).context, objective=lambda logits, *_: 0 * logits.sum()):
            gradients = step(run.scheme(name))[1]
        assert gradients[learner].any() and not gradients["hard_head.weight" if name == "ssd" else "head.weight"].any()


@claim("oltr")
def attention_and_centroids_train(run):
    assert run.stages[1].tensors("backbone")["blocks.2.output.weight"].any()
    means = run.stages[0].tensors("features")["train"][run.data.labels("train") == RAREST].mean(0)
    assert 0 < (run.stages[1].tensors("head")["centroids"][RAREST] - means).norm() < 0.5 * means.norm()


@claim("gistnet")
def only_natural_batches_shape_the_constellation(run):
    scheme = run.scheme("gistnet")
    # Only the nearest point gets a gradient. Of two small opposite displacements, one is nearer than the centre.
    scheme.head.displacements.data[1] = -scheme.head.displacements.data[0].mul_(0.01)
    both = step(scheme)[1]["head.displacements"]
    with setting(scheme, balanced_weight=0):
        assert both.any() and torch.allclose(step(scheme)[1]["head.displacements"], both)
    assert not step(scheme, 0)[1]["head.displacements"].any()


@claim("rsg", "imbalance_cyclegan")
def late_batches_grow_by_rare_labels(run):
    scheme = run.scheme("rsg" if run.method == "rsg" else "cyclegan")
    (early,), (late,) = seen_by(scheme, 0)[1], seen_by(scheme, 4)[1]
    assert len(early) == len(INDICES) < len(late) and COMMONEST not in late[len(early) :]


@claim("imbalance_cyclegan")
def the_gans_phase_leaves_the_classifier_alone(run):
    scheme = run.scheme("cyclegan")
    before, generator = deepcopy(scheme.state_dict()), deepcopy(scheme.gan[0].state_dict())
    scheme.train_gan(4)
    assert not differing(before, scheme.state_dict()) and "up.weight" in differing(
        generator, scheme.gan[0].state_dict()
    )


@claim("m2m")
def kept_translations_convince_the_teacher(run):
    scheme, wanted = run.scheme("m2m"), torch.arange(4).repeat(16)
    torch.manual_seed(0)
    images, before = scheme.context.inputs(scheme.members(wanted)), deepcopy(scheme.state_dict())
    with setting(scheme, gamma=0.3, beta=0.9, length=1.0):
        is_new = (fresh := scheme.replaced(images, wanted)).ne(images).flatten(1).any(1)
    assert is_new.any() and COMMONEST not in wanted[is_new] and not differing(before, scheme.state_dict())
    assert scheme.teachers[0](fresh).softmax(1)[range(64), wanted][is_new].min() >= 0.3


@claim("metasaug")
def the_meta_step_moves_the_covariances(run):
    scheme = run.scheme("metasaug")
    corrected = scheme.corrected(run.stages[0].tensors("features")["train"][INDICES], scheme.labels(INDICES), 0.5)
    assert scheme.covariances.any() and not torch.equal(corrected, scheme.covariances)


@claim("cam_sampling")
def only_rare_images_are_repainted(run):
    scheme = run.scheme("cam_sampling")
    images = seen_by(scheme)[0][0]
    with setting(scheme, shortfalls=0 * scheme.shortfalls):
        is_new = seen_by(scheme)[0][0].ne(images).flatten(1).any(1)
    assert is_new.any() and COMMONEST not in scheme.labels(INDICES)[is_new]


@claim("fsa")
def only_rare_maps_change_and_only_later_layers_train(run):
    scheme, maps = run.scheme("fsa"), []
    for chance in (0, 1):
        with (
            setting(scheme, chance=chance),
            scheme.encoder.backbone.blocks[2].register_forward_pre_hook(lambda _, inputs: maps.append(inputs[0])),
        ):
            gradients = step(scheme)[1]
    is_new = maps[0].ne(maps[1]).flatten(1).any(1)
    assert is_new.any() and COMMONEST not in scheme.labels(INDICES)[is_new]
    assert learning(gradients, "blocks.2") and not learning(gradients, "blocks.1")


@claim("pseudo_label", "alternate_sampling", "crest")
def the_pool_joins_with_the_teachers_labels(run):
    scheme = run.scheme(
        *{"crest": ("crest", 1), "alternate_sampling": ("pseudo_label", 1)}.get(run.method, ("pseudo_label",))
    )
    labelled, pool = len(run.data.labels("train")), scheme.union[scheme.union >= len(run.data.labels("train"))]
    assert torch.equal(scheme.all_labels[labelled:], scheme.guess()[1])
    assert 0 < len(pool) < len(run.data.leftover) if run.method == "crest" else len(pool) == len(run.data.leftover)


@claim("simclr", "moco_v2", "byol", "supcon", "kcl")
def the_first_stage_trains_features_without_the_head(run):
    scheme = run.scheme({"moco_v2": "moco"}.get(run.method, run.method))
    loss, gradients = step(scheme)
    assert learning(gradients, "encoder") and not learning(gradients, "head")
    with setting(scheme.context, labels=scheme.context.labels.roll(100)):
        uses_labels = abs(step(scheme)[0] - loss) > 0.02
    assert uses_labels == (run.method in ("supcon", "kcl"))
    first, second = scheme.views(INDICES).chunk(2)
    assert (first - second).abs().mean() > 0.02


@claim("moco_v2", "byol", "kcl", "paco")
def the_target_follows_slowly(run):
    scheme = run.scheme({"moco_v2": "moco"}.get(run.method, run.method))
    online, target = (next(networks[0].parameters()) for networks in (scheme.online, scheme.target))
    expected = 0.9 * target + 0.1 * online
    assert not target.requires_grad and not torch.equal(target, online) and scheme.kept_share(16) == 1 - 10 / 75
    scheme.follow(0.9)
    torch.testing.assert_close(target, expected)
    if run.method != "byol":
        queue = scheme.queue
        scheme(INDICES)
        assert torch.equal(scheme.queue[32:], queue[:-32]) and torch.equal(
            scheme.queue_labels[:32], scheme.labels(INDICES)
        )


@claim("hybrid_sc", "hybrid_psc")
def the_classifier_takes_over_from_the_contrast(run):
    scheme = run.scheme("hybrid", run.method == "hybrid_psc")
    early, late = step(scheme, 0)[1], step(scheme, 4)[1]
    assert learning(early, "projector") and not learning(early, "head") and learning(late, "head")
    assert learning(early, "prototypes") == (run.method == "hybrid_psc")


@claim("lift", "linear_probe")
def the_loss_takes_over_the_prior(run):
    loss = run.calls()[-1]["loss"]
    counts = torch.tensor(run.data.counts())
    torch.testing.assert_close(loss.prepare(torch.zeros(4)).softmax(0), (counts / counts.sum()).float())


@pytest.mark.parametrize(
    "method", sorted({one.id for task in BOTH_TASKS for one in select_methods(["all"], task)} - {"erm"})
)
def test_the_claim_holds(method, request):
    for check in CLAIMS[method]:
        check(Evidence(method, request))
