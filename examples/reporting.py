"""Where the examples put their results: on the screen and in a folder, or in the manual."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import timing
from benchmarks.__main__ import fill
from benchmarks.environments import ROOT


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--out", type=Path, default=Path("out"), help="where plots go")
    options.add_argument("--docs", action="store_true", help="rewrite the manual's results")
    return options


def image(args: Any, name: str) -> Path:
    folder = ROOT / "docs/images" if args.docs else args.out
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}.png"


def table(args: Any, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = timing.table(header, rows)
    print(f"\n{text}\n", flush=True)
    if args.docs:
        fill(name, text)
