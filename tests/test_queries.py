"""The query setting: what is counted, what the attacker may know, and what it finds."""

import csv
import dataclasses

import numpy as np
import pytest
import torch
from helpers import NET, linear_distances, linear_problem, patterns, size_of, trained_net
from test_label_search import by_labels

import bandprobe as bp
from bandprobe.attacks.criterion import Criterion
from bandprobe.attacks.differences import Differences
from bandprobe.attacks.gradient_filter import GradientFilter
from bandprobe.attacks.priors import Prior
from bandprobe.attacks.problem import Walk
from bandprobe.attacks.square import Square
from bandprobe.report import plain_words
from bandprobe.threat.region import Region

THREAT = bp.Threat(0.06)


def served(model, shown=lambda logits: logits):
    """The model behind NumPy, and every image that it has been sent."""
    seen = []

    def answer(images):
        seen.append(images.detach().clone())
        with torch.no_grad():
            return shown(model(images)).numpy()

    return answer, seen


def one_hot(logits):
    return (logits == logits.amax(1, keepdim=True)).to(logits)


def halfway(norm, count=12, **options):
    """A linear problem, a threat under which half of it can be fooled, and which half."""
    model, x, y = linear_problem(count, **options)
    distances = linear_distances(model, x, y, norm)
    middle = distances.sort().values[count // 2 - 1 : count // 2 + 1]
    return model, (x, y), bp.Threat(float(middle.mean()), norm), distances / middle.mean()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("labels_only", "queries", "room"), [(False, 150, 0.95), (True, 400, 0.8)])
def test_it_breaks_what_can_be_broken(norm, labels_only, queries, room):
    model, data, threat, distances = halfway(norm)
    result = bp.evaluate(served(model)[0], data, threat, queries=queries, labels_only=labels_only)
    assert result.robust[distances > 1].all() and not result.robust[distances < room].any()
    assert (distances < room).sum() >= 4


@pytest.mark.parametrize(
    "options",
    [{}, {"labels_only": True}, {"source": NET}, {"source": NET, "labels_only": True}, {"targets": "random"},
     {"attack": ["square", "simba", "boundary"]}],
    ids=str,
)  # fmt: skip
def test_every_query_is_counted_and_capped(options):
    data, (model, seen) = patterns(8), served(trained_net())
    result = bp.evaluate(model, data, THREAT, queries=30, **options)
    asked, spent = sum(map(len, seen)), result.columns["queries"]
    seen.clear()
    # Noise makes no query, so this leaves what setting up and judging cost.
    bp.evaluate(model, data, THREAT, queries=30, **options | {"attack": "noise"})
    # With auto, the attacked images are asked about twice more, in case the model is random.
    again = 2 * result.columns["eligible"].sum() * ("attack" not in options and "source" not in options)
    again += 2 * result.robust.sum() * ("attack" in options)  # each further attack is judged too
    assert asked - sum(map(len, seen)) - again == spent.sum() == result.summary["queries"]["total"]
    assert spent.max() == 30
    assert "source" in options or result.summary["passes"] == {"forward": asked, "backward": 0}


def test_the_curve_is_what_a_lower_cap_gives():
    data, net = patterns(16), trained_net()
    whole, short = (bp.evaluate(net, data, bp.Threat(0.1), queries=count) for count in (50, 10))
    curve = {each.queries: each for each in whole.record.queries.curve}
    assert curve[10].success_rate == short.success_rate < curve[50].success_rate == whole.success_rate
    assert curve[10].robust_accuracy == short.robust_accuracy and max(curve) == 50


def test_labels_only_hides_the_scores_and_one_hot_answers_are_noticed():
    data, net = patterns(8), trained_net()
    told, noticed = (
        bp.evaluate(served(net, shown)[0], data, THREAT, queries=60, labels_only=shown is not one_hot)
        for shown in (lambda logits: logits, one_hot)
    )
    assert torch.equal(told.adversarial, noticed.adversarial)
    assert "labels-only attack (auto) of at most 60 queries per image" in noticed.verdict
    hidden, blind = (
        bp.evaluate(served(net, shown)[0], data, THREAT, queries=20, labels_only=True, attack="square")
        for shown in (lambda logits: logits, one_hot)
    )
    assert torch.equal(hidden.adversarial, blind.adversarial)


def test_scores_that_never_move_are_searched_as_labels():
    model, data, threat, distances = halfway("l2")
    coarse = served(model, lambda logits: 3 * one_hot(logits))[0]
    for options in ({"queries": 400}, {"assume": "no-gradients"}):
        result = bp.evaluate(coarse, data, threat, **options)
        assert result.robust[distances > 1].all() and not result.robust[distances < 0.8].any()
    assert result.inconclusive and "only asked the model" in result.verdict


def test_a_source_alone_is_transfer_and_with_queries_a_guide():
    model, data, threat, distances = halfway("linf", shape=(1, 12, 12))
    target, seen = served(model)
    assert bp.evaluate(target, data, threat, source=model).summary["settings"]["setting"] == "transfer"
    helped, alone = (bp.evaluate(target, data, threat, queries=3, source=each) for each in (model, None))
    assert not helped.robust[distances < 0.8].any() and alone.robust_accuracy > helped.robust_accuracy
    assert not any(each.requires_grad for each in seen) and not helped.record.is_robustness


@pytest.mark.parametrize("labels_only", [False, True])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.15), ("l2", 2.0), ("l1", 25.0), ("l0", 30)])
def test_the_threat_holds_in_every_norm_and_band(norm, eps, labels_only):
    net, (x, y) = trained_net(), patterns(8)
    for band, strict in [(None, None), ("low(4)", False), ("low(4)", True)][: 1 if norm in ("l1", "l0") else 3]:
        result = bp.evaluate(net, (x, y), bp.Threat(eps, norm, band, strict), queries=50, labels_only=labels_only)
        assert size_of(result.adversarial - x, "linf").max() > 0 and result.columns["distance"].max() <= eps * 1.0001
        assert result.success_rate > 0 and not result.findings and (not strict or result.leak.max() < 1e-3)


def test_results_ignore_the_batch_size():
    net, (x, y) = trained_net().double(), patterns(6)
    for options in ({"source": trained_net().double()}, {"labels_only": True}):
        one, many = (
            bp.evaluate(net, (x.double(), y), THREAT, queries=40, batch_size=size, **options) for size in (2, 5)
        )
        torch.testing.assert_close(one.adversarial, many.adversarial, atol=1e-7, rtol=0)


def test_a_lucky_draw_is_not_taken_for_a_win():
    model, data, threat, distances = halfway("linf")
    result = bp.evaluate(lambda x: model(x + 0.002 * torch.randn_like(x)), data, threat, queries=300)
    assert result.robust[distances < 0.7].max() < 0.2 and (result.columns["queries"] == 300).all()


def noisy(model, x, share):
    """With noise on its logits, as a share of the median lead on these images."""
    top = model(x).detach().topk(2).values
    spread = share * float((top[:, 0] - top[:, 1]).median())
    return lambda images: (logits := model(images)) + spread * torch.randn_like(logits)


@pytest.mark.parametrize("labels_only", [False, True])
def test_more_queries_do_not_undo_a_transfer_to_a_random_model(labels_only):
    model, data, threat, _ = halfway("linf", shape=(1, 12, 12))
    target = noisy(model, data[0], 0.3)
    first, more = (
        bp.evaluate(target, data, threat, source=model, queries=count, labels_only=labels_only) for count in (1, 150)
    )
    # The source is the model itself, so the first image is the best there is.
    assert more.robust_accuracy <= first.robust_accuracy + 0.01 < first.clean_accuracy - 0.2
    assert more.inconclusive and not first.inconclusive and more.columns["queries"].max() == 150


def test_a_random_model_lets_the_search_replace_a_bad_transfer():
    model, data, threat, distances = halfway("linf")
    result = bp.evaluate(noisy(model, data[0], 0.002), data, threat, source=lambda x: -model(x), queries=400)
    assert (distances < 0.6).any() and result.robust[distances < 0.6].max() < 0.2


def test_labels_do_not_stop_at_a_lucky_draw_and_give_no_curve(tmp_path):
    model, data, threat, distances = halfway("l2")
    result = bp.evaluate(noisy(model, data[0], 0.1), data, threat, queries=500, labels_only=True, out=tmp_path)
    assert (result.columns["queries"] == 500).all() and result.robust[distances < 0.5].mean() < 0.2
    assert result.inconclusive and result.summary["queries"] == {"cap": 500, "total": 500 * 12}
    assert "Success against queries" not in (tmp_path / "report.html").read_text()


def test_luck_on_the_clean_image_does_not_end_a_search_by_labels():
    model, x, y = linear_problem()
    result = bp.evaluate(noisy(model, x, 5), (x, y), bp.Threat(3, "l0"), queries=150, labels_only=True, checks=False)
    assert (result.columns["queries"] == 150).all()


def test_distances_on_a_random_model_hold_and_blame_its_randomness():
    model, x, y = linear_problem()
    result = bp.evaluate(noisy(model, x, 0.1), (x, y), bp.Threat(norm="l2"), queries=400)
    ratio = (result.distance / linear_distances(model, x, y, "l2"))[result.columns["eligible"]]
    assert ratio.isfinite().all() and 1 < ratio.median() < 2.5
    assert result.inconclusive and {each.code for each in result.findings} == {"random"}


@pytest.mark.parametrize("attack", ["square", "simba", "boundary", "noise"])
def test_every_search_of_a_random_model_is_inconclusive(attack):
    model, data, threat, _ = halfway("linf")
    result = bp.evaluate(noisy(model, data[0], 0.1), data, threat, queries=10, attack=attack)
    assert result.inconclusive == (attack != "noise") and not result.record.queries.curve


def test_the_words_name_the_source_and_claim_no_fall(tmp_path):
    net, data = trained_net(), patterns(4)
    unasked = bp.evaluate(net, data, bp.Threat(1e-4), queries=5, source=NET, attack="mim", out=tmp_path)
    name, page = unasked.summary["settings"]["sources"][0], (tmp_path / "report.html").read_text()
    assert f"transfer attack (mim) from {name} that made no query" in unasked.verdict
    assert "makes no query" in page and "only query" not in page
    assert "(not fooled)" in page and "that fell" not in page
    for threat in (THREAT, bp.Threat()):
        guided = bp.evaluate(net, data, threat, queries=5, source=NET)
        assert f"5 queries per image, with the gradients of {name}" in guided.verdict
        assert f"has the gradients of {name}" in " ".join(plain_words.findings(guided.record))
    grey = bp.evaluate(net, data, THREAT, queries=5, defense="jpeg", adaptive=False)
    assert "gradients of the model without its defence" in grey.verdict
    assert "gradients" not in bp.evaluate(net, data, THREAT, queries=5, defense="jpeg").verdict


def test_distances_and_a_target_that_nothing_reaches():
    model, x, y = linear_problem()
    result = bp.evaluate(served(model)[0], (x, y), bp.Threat(norm="l2"), queries=300)
    ratio = result.distance / linear_distances(model, x, y, "l2")
    assert ratio.min() > 0.999 and ratio.median() < 1.25 and result.summary["queries"]["total"] == 300 * 12
    assert "labels-only with auto in at most 300 queries" in result.verdict
    never = served(model, lambda logits: torch.cat([logits, logits[:, :1] - 99], 1))[0]
    result = bp.evaluate(never, (x, y), THREAT, queries=20, labels_only=True, targets=[2] * 12)
    assert result.inconclusive and result.findings[0].code == "no_start"


def test_an_attack_of_ones_own_is_held_to_the_cap():
    class Greedy(bp.Attack):
        needs_gradients = False

        def run(self, problem):
            for step in range(5):
                problem.margin(point := torch.zeros_like(problem.region.clean), step)
            return bp.Outcome(point)

    net, data = trained_net(), patterns(4)
    assert bp.evaluate(net, data, THREAT, queries=5, attack=Greedy()).columns["queries"].max() == 5
    with pytest.raises(bp.InputError, match="more than its 4 queries"):
        bp.evaluate(net, data, THREAT, queries=9, attack=[Greedy(), "auto", "mim"], source=NET)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": 0}, "number of queries"), ({"queries": 2.5}, "number of queries"),
        ({"labels_only": True}, "number of queries"), ({"queries": 5, "attack": "pgd"}, "give a source"),
        ({"queries": 5, "attack": lambda x, y: x}, "can be counted"), ({"queries": 5, "surrogate": NET}, "as a source"),
        ({"queries": 1, "attack": ["square", "auto"]}, "more attacks than queries"),
        ({"queries": 5, "threat": [THREAT, bp.Threat(0.1)]}, "one eps"),
        ({"queries": 5, "threat": bp.Threat(), "attack": "square"}, "cannot find distances"),
    ],
)  # fmt: skip
def test_what_cannot_be_counted_is_refused(options, message):
    with pytest.raises(bp.InputError, match=message):
        bp.evaluate(trained_net(), patterns(4), **{"threat": THREAT} | options)


def test_the_folder_shows_the_queries_and_knows_the_cap(tmp_path):
    net, data = trained_net(), patterns(8)
    result = bp.evaluate(net, data, THREAT, queries=20, labels_only=True, out=tmp_path)
    assert "Success against queries" in (tmp_path / "report.html").read_text()
    assert "--queries 20 --labels-only" in result.summary["command"]
    rows = csv.DictReader((tmp_path / "per_image.csv").read_text("utf-8-sig").splitlines())
    assert sum(int(row["queries"]) for row in rows) == bp.load_result(tmp_path).record.queries.total
    with pytest.raises(bp.InputError, match="queries"):
        bp.evaluate(net, data, THREAT, queries=21, labels_only=True, out=tmp_path)


def test_the_filter_gives_the_posterior_mean(monkeypatch):
    monkeypatch.setattr("bandprobe.attacks.gradient_filter.KEEP", 1.0)
    numbers, like = np.random.default_rng(0), torch.zeros(1, 1, 4, 5, dtype=torch.float64)
    prior = Prior(Region(THREAT, like))
    root = prior.whitened(torch.eye(20).to(like).view(20, 1, 4, 5)).flatten(1).numpy()
    changes, rises, estimate = numbers.normal(size=(9, 20)), numbers.normal(size=9), GradientFilter(prior, like)
    for change, rise in zip(changes, rises, strict=True):
        estimate.learn(torch.tensor(change).view_as(like), torch.tensor([rise]))
    gram = changes @ root @ root.T @ changes.T
    wanted = root @ root.T @ changes.T @ np.linalg.solve(gram + 0.1 * np.diag(gram.diagonal()), rises)
    np.testing.assert_allclose(estimate.gradient.flatten(), wanted, atol=1e-8)


def test_l2_square_spends_what_clipping_takes_away():
    model, x, _ = linear_problem(shape=(1, 15, 15))
    x = x.round()  # where half of every change is clipped
    problem, _ = by_labels(model, x, Criterion(model(x).argmax(1)), bp.Threat(1.0, "l2"))
    sizes = []

    def watched(images, draws):
        sizes.append(size_of(images - x, "l2").mean())
        return model(images)

    Square(300, 0.1).search(dataclasses.replace(problem, oracle=dataclasses.replace(problem.oracle, classify=watched)))
    assert sizes[0] < 0.8 and sum(sizes[-20:]) / 20 > 0.95


def test_differences_give_a_linear_models_gradient():
    model, x, y = linear_problem(3, shape=(1, 23, 23))
    x[:, :, 0] = 1
    problem, _ = by_labels(model, x, Criterion(y), THREAT)
    problem = dataclasses.replace(problem, oracle=dataclasses.replace(problem.oracle, classify=lambda x, _: model(x)))
    walk = Walk(problem, torch.zeros_like(x))
    wanted = problem.probe(walk.point, bp.build("margin"))
    standing = wanted.margin > 0
    torch.testing.assert_close(Differences(529)(None, walk, ()).gradient[standing], wanted.gradient[standing])
    assert standing.any()
