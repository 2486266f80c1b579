"""Sampling, refitting, estimates and rules, on simulated features."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import Ridge

from afield import AfieldError
from afield.adaptation.estimates import balanced_accuracy, paired_gain
from afield.adaptation.refit import recentre, refit_labelled, refit_to_prior
from afield.adaptation.rules import SKIPPED, Targets, choose_rule, threshold_table
from afield.adaptation.sampling import NOT_ASKED, PURPOSES, draw, sampling_weights, stratify
from afield.adaptation.source import Source
from afield.adaptation.update import update
from afield.heads import Head, ridge_solver
from afield.inference.novelty import FeatureStatistics
from afield.inference.shift_test import compare_batch

EVEN, SKEWED = (1, 1, 1, 1, 1), (16, 1, 1, 1, 1)


class World:
    """Gaussian classes, and the best linear head for them."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.means = self.rng.normal(0, 0.6, (5, 48))
        self.head = Head(self.means, -np.square(self.means).sum(axis=1) / 2)
        self.reference = FeatureStatistics.fit(*self.draw(1000), classes=5)
        self.source = Source(self.head, self.reference)

    def draw(self, count, prior=EVEN, shift=0):
        labels = self.rng.choice(5, count, p=np.array(prior) / sum(prior))
        return self.means[labels] + self.rng.normal(size=(count, 48)) + shift, labels

    def recalls(self, head, shift=0):
        features, labels = self.draw(4000, shift=shift)
        return np.bincount(labels, head(features).argmax(axis=1) == labels) / np.bincount(labels)

    def collapsing_shift(self):
        return 2 * (self.means[0] - self.means.mean(axis=0)) + self.rng.normal(size=48)

    def update(self, features, labels, count, **more):
        strata, alone = stratify(self.head(features)), np.arange(len(labels))
        rows = draw(strata, alone, np.full(len(labels), NOT_ASKED), count, "fit", self.rng)
        how = {"current": self.head, "strata": strata, "groups": alone} | more
        return update(self.source, features, rows, labels[rows], **how)


@pytest.mark.parametrize("size", [2, 5, 30, 500])
def test_fresh_source_batches_rarely_raise_an_alarm_whatever_their_prior(size):
    world = World()
    for prior in ((1, 1, 1, 1, 1), (0, 1, 0, 0, 0)):
        tests = [compare_batch(world.draw(size, prior)[0], world.reference, 1) for _ in range(60)]
        assert np.mean([test.verdict == "shifted" for test in tests]) <= 0.05


def test_a_shift_is_caught_where_no_single_image_is_novel():
    world = World()
    features, labels = world.draw(30)
    tight = world.means[labels] + 0.6 * (features - world.means[labels] + world.rng.normal(size=48))
    test = compare_batch(tight, world.reference, 1)
    assert test.verdict == "shifted" and test.novel <= 0.05


@pytest.mark.parametrize("count", [10, 80])
def test_the_ridge_is_scikit_learns_about_a_prior(count):
    rng = np.random.default_rng(0)
    features, targets, weights = (
        rng.normal(size=(count, 30)),
        rng.random((count, 3)),
        rng.random(count),
    )
    prior = Head(rng.normal(size=(3, 30)), rng.normal(size=3))
    expected = Ridge(0.7).fit(features, targets - prior(features), weights)
    head, others = ridge_solver(prior, features, weights, 0.7)(targets), rng.normal(size=(5, 30))
    np.testing.assert_allclose(head(others), prior(others) + expected.predict(others), atol=1e-8)


@pytest.mark.parametrize("prior", [EVEN, SKEWED, (0, 0, 1, 0, 0)])
def test_without_labels_no_class_prior_is_taken_for_a_shift(prior):
    world = World()
    head = recentre(world.source, world.draw(500, prior)[0])
    assert world.recalls(head).min() > world.recalls(world.head).min() - 0.02


def test_a_shift_that_no_class_prior_explains_is_corrected():
    world = World()
    shift = 2 * world.collapsing_shift()
    features = world.draw(200, shift=shift)[0]
    moved = recentre(world.source, features)(features).mean(axis=0)
    corners = world.head(world.reference.features.means)
    assert np.ptp(world.head(features).mean(axis=0)) > 2 * np.ptp(corners, axis=1).max()
    assert np.ptp(moved) <= np.ptp(corners, axis=1).max() + 1e-6


@pytest.mark.parametrize("prior", [EVEN, SKEWED])
def test_a_stated_class_prior_rescues_a_collapsed_model(prior):
    world, prior = World(), np.array(prior) / sum(prior)
    shift = world.collapsing_shift()
    head = refit_to_prior(world.source, world.draw(300, prior, shift)[0], prior)
    assert (
        world.recalls(world.head, shift).mean() < 0.4 and world.recalls(head, shift).mean() > 0.85
    )


def test_a_class_that_is_stated_to_be_rare_keeps_its_recall():
    world, prior, falls = World(), np.array([12, 12, 12, 12, 1]) / 49, []
    for _ in range(50):
        noise = 2 * world.rng.normal(size=(4100, 48))  # So that the classes overlap.
        head = refit_to_prior(world.source, world.draw(100, prior, noise[:100])[0], prior)
        before, after = (world.recalls(each, noise[100:])[4] for each in (world.head, head))
        falls.append(before - after)
    assert np.mean(falls) <= 0 and max(falls) < 0.1


@pytest.mark.parametrize(("stated", "most"), [(0, 0.02), (0.02, 0.52)])
def test_a_class_that_took_the_site_gives_it_up_if_stated_rare_or_absent(stated, most):
    world, prior = World(), np.array([stated, *[(1 - stated) / 4] * 4])
    features = world.draw(300, prior, world.collapsing_shift())[0]
    head = refit_to_prior(world.source, features, prior)
    before, after = (np.mean(each(features).argmax(axis=1) == 0) for each in (world.head, head))
    assert before > 0.8 and after < most


@pytest.mark.parametrize("labelled", [[0, 1, 2, 3, 4], [0, 1, 2]])
def test_one_label_a_class_is_enough_and_classes_without_any_are_kept(labelled):
    world = World()
    shift = world.collapsing_shift()
    features, labels = world.draw(150, shift=shift)
    rows = [np.flatnonzero(labels == label)[0] for label in labelled]
    head = refit_labelled(world.source, features[rows], labels[rows], np.delete(features, rows, 0))
    assert world.recalls(head, shift).min() > 0.7


def test_a_rare_class_with_few_labels_keeps_its_recall():
    world, falls = World(), []
    for _ in range(10):
        shift = 0.4 * world.rng.normal(size=48)
        head = world.update(*world.draw(300, (12, 12, 12, 12, 1), shift), 20).head
        falls.append(world.recalls(world.head, shift)[4] - world.recalls(head, shift)[4])
    assert max(falls) < 0.1


def two_classes(rng, counts):
    """Unit Gaussians that mirror each other, so the best boundary gives both the same recall."""
    labels = np.repeat([0, 1], counts)
    return rng.normal(size=(len(labels), 300)) + 0.12 * (2 * labels[:, None] - 1), labels


def update_of_all(source, features, labels, **more):
    rows = np.arange(len(labels))
    how = {"current": source.head, "strata": stratify(source.head(features)), "groups": rows}
    return update(source, features, rows, labels, **how | more)


def test_many_labels_of_a_common_class_do_not_crowd_out_a_rare_one():
    rng, recalls = np.random.default_rng(0), []
    test, truth = two_classes(rng, (1000, 1000))
    for _ in range(10):
        source = Source(Head(rng.normal(size=(2, 300)), np.zeros(2)), None)
        head = update_of_all(source, *two_classes(rng, (150, 12))).head
        recalls.append(np.bincount(truth, head(test).argmax(axis=1) == truth) / 1000)
    common, rare = np.mean(recalls, axis=0)
    assert rare == pytest.approx(common, abs=0.08)


def test_the_same_skewed_labels_again_gain_nothing():
    rng = np.random.default_rng(0)
    source, site = (
        Source(Head(rng.normal(size=(2, 300)), np.zeros(2)), None),
        two_classes(rng, (150, 12)),
    )
    first = update_of_all(source, *site)
    again = update_of_all(source, *site, current=first.head, seen=np.ones(162, bool))
    assert again.gain.value == 0 and again.before.value == first.after.value


def test_labels_take_images_from_a_class_that_the_site_lacks():
    world = World()
    shift = world.collapsing_shift()
    head = world.update(*world.draw(400, (0, 1, 1, 1, 1), shift), 200).head
    assert world.recalls(world.head, shift)[1:].mean() < 0.3
    assert world.recalls(head, shift)[1:].mean() > 0.85


def test_an_update_advises_by_what_the_labels_show():
    world = World()
    shifted = world.draw(300, shift=world.collapsing_shift())
    few, many = world.update(*shifted, 25), world.update(*shifted, 150)
    assert few.advice == many.advice == "use" and few.gain.low < many.gain.value < few.gain.high
    assert many.after.high - many.after.low < (few.after.high - few.after.low) / 2
    assert world.update(*world.draw(600), 300).gain.high < 0.05

    unfair = world.update(*shifted, 25, fair=np.zeros(25, bool))
    assert not unfair.measured and "Cannot tell" in unfair.reason and unfair.advice == "label more"
    assert not world.update(*shifted, 25, skipped=20).measured
    scrambled = world.update(shifted[0], world.rng.permutation(shifted[1]), 40)
    assert scrambled.harmful and scrambled.advice != "use"


def test_two_labels_for_each_of_many_classes_are_not_called_harmful():
    rng = np.random.default_rng(0)
    means, labels = rng.normal(0, 0.45, (60, 64)), np.tile(np.arange(60), 10)
    head = Head(means, -np.square(means).sum(axis=1) / 2)
    source = Source(
        head, FeatureStatistics.fit(means[labels] + rng.normal(size=(600, 64)), labels, 60)
    )
    site = means[labels] + rng.normal(size=(600, 64)) + rng.normal(0, 0.7, 64)
    how = {"current": head, "strata": np.zeros(600, int), "groups": np.arange(600)}
    found = update(source, site, np.arange(120), labels[:120], **how)
    before, after = (np.mean(x(site[120:]).argmax(1) == labels[120:]) for x in (head, found.head))
    assert (
        after > before and not found.harmful and found.gain.low < after - before < found.gain.high
    )


def test_weights_undo_the_strata_wherever_labelling_stops():
    rng = np.random.default_rng(0)
    strata = np.repeat([0, 1, 2], [900, 80, 20])
    values, unasked = rng.random(1000) + strata, np.full(1000, NOT_ASKED)
    draws = [draw(strata, np.arange(1000), unasked, 40, "fit", rng) for _ in range(300)]
    for count in (12, 40):
        means = [
            np.average(values[x[:count]], weights=sampling_weights(strata, x[:count]))
            for x in draws
        ]
        assert np.mean(means) == pytest.approx(values.mean(), abs=0.02)
    assert all(2 in strata[rows[:8]] for rows in draws)


@pytest.mark.parametrize("patients", [6, 20, 400])
def test_purposes_share_no_group_and_no_image_is_asked_for_twice(patients):
    rng = np.random.default_rng(0)
    strata, groups = rng.integers(0, 4, 400), np.arange(400) % patients
    purposes = np.full(400, NOT_ASKED)
    for purpose in 2 * PURPOSES:
        rows = draw(strata, groups, purposes, 25, purpose, rng)
        assert len(set(rows)) == 25 and (purposes[rows] == NOT_ASKED).all()
        purposes[rows] = PURPOSES.index(purpose)
    used = [set(groups[purposes == each]) for each in range(3)]
    assert sum(map(len, used)) == len(set.union(*used))


@pytest.mark.parametrize("recalls", [(0.97, 0.97), (0.95, 0.6), (0.5, 0.5)])
def test_intervals_cover_with_a_rare_class_and_thirty_labels(recalls):
    rng, covered = np.random.default_rng(0), []
    labels = (rng.random(5000) < 0.1).astype(int)
    before, after = rng.random(5000) < np.array(recalls)[labels], rng.random(5000) < 0.9
    strata, unasked = np.where(before, labels, 1 - labels), np.full(5000, NOT_ASKED)
    old, new = (np.mean(np.bincount(labels, x) / np.bincount(labels)) for x in (before, after))
    for _ in range(200):
        rows = draw(strata, np.arange(5000), unasked, 30, "fit", rng)
        sample = labels[rows], 2, sampling_weights(strata, rows)
        score, gain = (
            balanced_accuracy(before[rows], *sample),
            paired_gain(before[rows], after[rows], *sample),
        )
        covered.append([score.low <= old <= score.high, gain.low <= new - old <= gain.high])
    assert np.mean(covered, axis=0).min() >= 0.9


def rule_for(scores, labels, groups, **targets):
    probabilities = np.c_[expit(-scores), expit(scores)]
    return choose_rule(probabilities, labels, groups, "ab", Targets(**targets, confidence=0.9))


@pytest.mark.parametrize("case", ["plain", "the hardest are skipped", "frames are alike"])
def test_guarantees_break_no_more_often_than_they_say(case):
    """Scores of class a are N(−2, 1) and of b N(2, 1), so the true rates are known."""
    rng, broken, size = np.random.default_rng(0), [], 8 if case == "frames are alike" else 1
    for _ in range(200):
        labels, groups = np.repeat(rng.integers(0, 2, 150), size), np.repeat(range(150), size)
        scores = 4 * labels - 2 + np.repeat(rng.normal(size=150), size)
        if case == "the hardest are skipped":
            labels = np.where((2 * labels - 1) * scores < 0.7, SKIPPED, labels)
        found, capped = (
            rule_for(scores, labels, groups, **each)
            for each in ({"recall": {"b": 0.9}}, {"false_alarms": {"b": 0.1}})
        )
        low, high = (np.log(x / (1 - x)) for x in (found.thresholds["b"], capped.thresholds["b"]))
        broken.append([norm.sf(low, 2) < 0.9, norm.sf(high, -2) > 0.1])
    assert np.mean(broken, axis=0).max() <= 0.125
    assert found.about["unit"] == ("groups" if size > 1 else "images")


def test_targets_that_exclude_each_other_are_refused():
    labels, rng = np.arange(400) % 2, np.random.default_rng(0)
    how = {"recall": {"b": 0.9}, "false_alarms": {"b": 0.1}}
    assert rule_for(6 * labels + rng.normal(size=400), labels, np.arange(400), **how).thresholds
    with pytest.raises(AfieldError, match="both that recall"):
        rule_for(labels + rng.normal(size=400), labels, np.arange(400), **how)


def test_the_table_counts_what_each_threshold_finds():
    rng = np.random.default_rng(0)
    positive = rng.random(200) < 0.3
    probabilities = expit(8 * positive - 3 + 3 * rng.normal(size=200))
    rows = threshold_table(probabilities, positive)
    for row in rows:
        reached = probabilities >= float(f"{row['threshold']:.9g}")
        assert row["recall"].value == pytest.approx(reached[positive].mean())
        assert row["false_alarms"].value == pytest.approx(reached[~positive].mean())
    assert len(rows) > 5 and rows[-1]["recall"].value == 1 > rows[-1]["recall"].low
