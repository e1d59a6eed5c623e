"""The README's figure: python -m examples.kodak RESULTS_DIRECTORY... --out FILE

Each directory is the `--out` of a `semlink eval` on Kodak at the rate 1/16.
docs/results.md has the commands. A later directory replaces an earlier one's points.
"""

import json
from collections import defaultdict
from pathlib import Path

import click
from matplotlib.figure import Figure

from semlink.evaluation.outputs import FIGURE_METADATA
from semlink.io.output_guard import guard_outputs

# Read from the plot "Kodak dataset, AWGN channel" in github.com/KeYang8/WITT (Yang et al. 2023), to about 0.1 dB.
_WITT_PSNR_BY_SNR_DB = {1: 29.7, 4: 31.3, 7: 32.6, 10: 33.6, 13: 34.3}
_CHANNEL_TITLES = {"awgn": "AWGN", "rayleigh": "Rayleigh block fading"}
# The label, color and line format of each task and scheme.
_CURVE_STYLES = {
    ("image", "semantic"): ("semlink image", "#0072B2", "o-"),
    ("image", "digital"): ("HEVC + LDPC", "#D55E00", "s-"),
    ("image", "capacity"): ("HEVC + a code at capacity", "#E69F00", "^--"),
}


@click.command()
@click.argument("directories", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", "output_path", type=click.Path(dir_okay=False, path_type=Path), required=True)
def main(directories: tuple[Path, ...], output_path: Path) -> None:
    """Plot PSNR against SNR for each channel."""
    points: defaultdict[tuple[str, str, str], dict[float, float]] = defaultdict(dict)
    for directory in directories:
        for row in json.loads((directory / "results.json").read_text()):
            points[row["channel"], row["task"], row["scheme"]][row["snr_db"]] = row["value"]

    figure = Figure((9, 4), layout="constrained")
    panels = figure.subplots(1, len(_CHANNEL_TITLES), sharey=True)
    for axes, (channel, title) in zip(panels, _CHANNEL_TITLES.items(), strict=True):
        for (task_name, scheme), (label, color, line_format) in _CURVE_STYLES.items():
            if curve := sorted(points[channel, task_name, scheme].items()):
                axes.plot(*zip(*curve, strict=True), line_format, label=label, color=color, markersize=4)
        axes.set(title=f"Kodak, rate 1/16, {title}", xlabel="SNR, Es/N0 (dB)")
        axes.grid(alpha=0.3)
    panels[0].plot(*zip(*_WITT_PSNR_BY_SNR_DB.items(), strict=True), "k*", label="WITT, as published")
    panels[0].set_ylabel("PSNR (dB)")
    panels[0].legend(frameon=False)
    with guard_outputs([output_path]):
        figure.savefig(output_path, dpi=110, metadata=FIGURE_METADATA)


if __name__ == "__main__":
    main()
