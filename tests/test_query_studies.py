"""The query setting in a study."""

import pandas as pd
import pytest
from helpers import NET, patterns, trained_net

import bandprobe as bp
from bandprobe.report.methods import paragraphs


def test_each_model_is_queried_for_its_own_images(tmp_path):
    models, data = {"A": trained_net(), "B": lambda x: trained_net()(x.flip(3))}, patterns(8)
    design = {"data": data, "names": models, "models": ["A", "B"], "eps": 0.1, "queries": 12, "checks": False}
    study = bp.run(design | {"sources": ["white-box", NET]}, tmp_path)
    cells = study.cells()
    assert set(cells["source"]) == {"black-box", NET} and set(cells["attack"]) == {"auto in 12 queries"}
    for name, model in models.items():
        for label, source in (("black-box", None), (NET, NET)):
            alone = bp.evaluate(model, data, bp.Threat(0.1), queries=12, source=source, checks=False)
            assert study.cells(model=name, source=label)["robust_accuracy"].item() == alone.robust_accuracy


def test_queries_join_the_worst_case_and_the_paragraph(tmp_path):
    grids = [{"attacks": "noise"}, {"queries": 12}, {"queries": 30}]
    study = bp.run({"data": patterns(8), "models": NET, "baseline": NET, "eps": 0.1, "grid": grids}, tmp_path)
    (standing,) = study.summary["standings"]
    assert (standing["attacks"], standing["robustness"]) == (3, False)
    assert standing["value"] == study.per_image().groupby("id")["robust"].min().mean()
    stated = paragraphs(study.summary)[0]
    assert r"With at most 12 or 30 queries per image for the model's scores, we ran \texttt{auto}." in stated
    assert "In the tables" not in stated


@pytest.mark.parametrize("order", [1, -1])
def test_cells_with_and_without_queries_fill_the_same_columns(order, tmp_path):
    grids = [{"attacks": "noise"}, {"queries": 12}][::order]
    bp.run({"data": patterns(8), "models": NET, "eps": 0.1, "targets": "random", "grid": grids}, tmp_path)
    table = pd.read_csv(tmp_path / "per_image.csv")
    assert (table["queries"].isna() == (table["attack"] == "noise")).all()
    assert table["target"].isin(range(4)).all() and table["reached"].isin([0, 1]).all()
