"""Packs as Parquet: one row for each pack."""

from pathlib import Path

import pyarrow.parquet as pq

from snugpack.errors import SnugpackError

VERSION = 1
_KEY = b"snugpack.packs.version"


def check_version(path: str | Path) -> None:
    """Refuse packs in a later format. Any other Parquet file passes."""
    stated = (pq.read_schema(path).metadata or {}).get(_KEY)
    if stated is not None and not (stated.isdigit() and int(stated) <= VERSION):
        raise SnugpackError(
            f"{path}: these packs are in format {stated.decode(errors='replace')}, and this snugpack reads up to "
            f"{VERSION}. Upgrade snugpack, or pack the data again."
        )
