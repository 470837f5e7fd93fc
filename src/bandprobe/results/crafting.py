"""What `bandprobe craft` reports: how many images fool the models that they were made on, before and after saving."""

from dataclasses import asdict, dataclass
from typing import Any

from bandprobe.core.errors import printable
from bandprobe.core.files import write_json, write_table
from bandprobe.core.folders import Folder
from bandprobe.core.specs import show_pixels
from bandprobe.engine.shard import Shard
from bandprobe.results.figures import common, short


@dataclass(frozen=True)
class Fooled:
    """Shares of the images, each a mean over the models and their draws. In a targeted run only the target counts."""

    clean: float
    crafted: float
    saved: float


@dataclass(frozen=True)
class CraftedFiles:
    rows: Shard
    settings: dict[str, Any]

    @property
    def fooled(self) -> Fooled:
        return Fooled(*(float(self.rows.columns[f"fooled_{when}"].mean()) for when in ("clean", "crafted", "saved")))

    def write(self, folder: Folder) -> None:
        columns = self.rows.columns
        write_table(folder.new("per_image.csv"), {name: short(values) for name, values in columns.items()})
        figures = {"images": len(columns["id"]), "fooled": asdict(self.fooled)}
        figures |= {"largest_distance": float(columns["distance"].max())}
        figures |= {"outside_budget": int(columns["outside_budget"].sum())}
        described = {"kind": "crafting", "settings": self.settings}
        write_json(folder.new("summary.json"), common(self.rows, self.rows.findings) | described | figures)

    def __str__(self) -> str:
        settings, columns, fooled = self.settings, self.rows.columns, self.fooled
        kind = "PNG files" if settings["quality"] is None else f"JPEG files of quality {settings['quality']}"
        lines = [
            f"{len(columns['id']):,} {kind}, crafted by {settings['attack']} on {' + '.join(settings['models'])}",
            f"{'Reach the target' if settings['targets'] else 'Misclassified'}: {fooled.clean:.1%} when clean, "
            f"{fooled.crafted:.1%} as crafted, {fooled.saved:.1%} read back from the files",
        ]
        if outside := int(columns["outside_budget"].sum()):
            lines.append(
                f"Saving moved {outside:,} images outside the budget of {show_pixels(settings['eps'])}, "
                f"to distances of up to {float(columns['distance'].max()):.3g}."
            )
        lines += [each.text for each in self.rows.findings]
        lines.append("This is no robustness figure. For one, use `bandprobe evaluate`.")
        return "\n".join(map(printable, lines))
