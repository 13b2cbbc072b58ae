"""Refuses what cannot fit, before TensorFlow tries and the kernel ends the process."""

import os


def require_memory(what: str, size: int, cure: str) -> None:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > total:
        needed, had = (f"{amount / 1e9:,.1f} GB" for amount in (size, total))
        raise ValueError(f"{what} needs {needed}, and this machine has {had}. {cure}.")
