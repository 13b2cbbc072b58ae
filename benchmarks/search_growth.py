"""How `TopK`'s time and memory grow with the table. It needs Linux with glibc."""

import ctypes
import functools
import os
from unittest import mock

from benchmarks import search, timing


def run() -> dict[str, str]:
    rows, queries, lines = search.rows_of(0.0), search.queries_of(search.QUERIES), []
    for path, switch, rounds in (("native", "1", search.ROUNDS), ("TensorFlow", "0", 3)):
        with mock.patch.dict(os.environ, TF_SPARSE_OPTIM_NATIVE=switch):
            small, large = search.searcher(rows[: len(rows) // 10]), search.searcher(rows)
            large.get_concrete_function(queries), small(queries[:1])
            ctypes.CDLL(None).malloc_trim(0)  # Memory that is used again would not show.
            before, _ = timing.reset_peak(), large(queries)
            added, _ = (timing.resident_bytes("VmHWM") - before) / 1e6, small(queries)
        calls = [functools.partial(find, queries) for find in (small, large)]
        turns = [[timing.median_ms(call, 0.3) for call in calls] for _ in range(rounds)]
        few, many = map(timing.Turns, zip(*turns))
        lines.append([path, few.median, many.median, many / few, added])
    header = ["Path", "100,000 rows, ms", "1,000,000 rows, ms", "Ratio", "Peak memory added, MB"]
    return {"search_growth": timing.table(header, lines)}
