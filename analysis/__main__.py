"""Run every study, and write its figure and its numbers."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from _study import options, write
from PIL import Image

from tabpg.files import atomic_write

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("[!_]*.py"))
GALLERY = FOLDER.parent / "docs" / "figures"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = options(__doc__)
    parser.add_argument("--gallery", action="store_true", help="also renew the gallery's pictures")
    chosen = parser.parse_args(arguments)
    if chosen.gallery and (chosen.quick or chosen.format != "png"):
        parser.error("--gallery takes full PNG figures. Leave out --quick and --format.")
    for name in NAMES:
        path = write(import_module(f"analysis.{name}").study, chosen)
        if chosen.gallery:
            shrink(path, GALLERY / path.name)


def shrink(source: Path, target: Path) -> None:
    """A palette makes the file about a third of the size."""
    with Image.open(source) as picture, atomic_write(target) as file:
        small = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        small.save(file, "png", optimize=True)


if __name__ == "__main__":
    main()
