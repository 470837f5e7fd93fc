"""The default profile: each image's distance in each ring of frequencies, and accuracy under filtering."""

from typing import Any

import numpy as np
import torch

from bandprobe.report.spectrum_tables import spectrum_text
from bandprobe.results.study import Study
from bandprobe.tasks.profiling import spectrum
from bandprobe.tasks.profiling.filtering import filtered_accuracy
from bandprobe.tasks.profiling.survey import Survey, columns_by_band, subject_of
from bandprobe.tasks.study.cells import NONE
from bandprobe.threat.threat import Threat


class Rings(Survey):
    IMAGES, STEPS = (128, 24), 5

    def __post_init__(self) -> None:
        count = spectrum.ring_count(*self.runs[0].images.probe.shape[-2:])
        self.rings = [f"equal_ring({number + 1}, {count})" for number in range(count)]
        self.threat, self.attack = Threat(norm=self.runs[0].threat.norm), f"shortest(steps={self.steps})"

    def grid(self) -> dict[str, Any]:
        return {"eps": [NONE], "attacks": [[self.attack]], "bands": [NONE, *self.rings]}

    def figures(self, results: Study) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        spectra, subjects = [], []
        for cell, run in zip(self.cells, self.runs, strict=True):
            columns = columns_by_band(results, cell)
            free, distance = columns[NONE], np.stack([columns[ring]["distance"] for ring in self.rings])
            spectra.append(spectrum.Spectrum(*subject_of(cell), free["eligible"], distance, free["distance"]))
            filtering = filtered_accuracy(run, torch.from_numpy(free["label"]))
            subjects.append(
                spectra[-1].figures() | {"clean_accuracy": float(free["clean"].mean()), "filtering": filtering}
            )
        compared = spectrum.comparisons(spectra)
        verdict, sentences = spectrum.conclusions(spectra, compared, self.threat.norm)
        figures = {"verdict": verdict, "conclusions": sentences, "edges": spectrum.edges(len(self.rings))}
        return figures | {"subjects": subjects, "comparisons": compared}, {}

    def text(self, summary: dict[str, Any]) -> str:
        return spectrum_text(summary)
