"""Writing embeddings as .npz or Parquet, in memory that does not grow with their number."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np

from engram_deploy.errors import InputError, pip_install
from engram_deploy.genomics.batches import groups
from engram_deploy.genomics.embedding import Embedding

_GROUP_VALUES = 1 << 21

# Writes to a file, and returns how many embeddings there were.
Writer = Callable[[Iterable[Embedding], IO[bytes]], int]


def writer_for(path: Path) -> Writer:
    if path.suffix.lower() == ".npz":
        return lambda embeddings, file: _write_npz(embeddings, file, path.parent)
    if path.suffix.lower() != ".parquet":
        raise InputError(f"The output's name must end in .npz or .parquet, unlike {path.name}.")
    try:
        import pyarrow  # noqa: F401
    except ImportError:
        raise InputError(f"Parquet needs pyarrow. Run `{pip_install('genomics')}`.") from None
    return _write_parquet


def _write_npz(embeddings: Iterable[Embedding], file: IO[bytes], scratch: Path) -> int:
    """An array's header comes first and holds its size, so the values wait in files."""
    count = width = longest = 0
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n", dir=scratch) as names,
        tempfile.TemporaryFile(dir=scratch) as vectors,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for item in embeddings:
            names.write(item.id + "\n")
            vectors.write(item.embedding.astype("<f4").tobytes())
            count, width, longest = count + 1, len(item.embedding), max(longest, len(item.id))
        names.seek(0)
        vectors.seek(0)
        with _array(archive, "ids", f"<U{longest}", (count,)) as member:
            for line in names:
                member.write(line[:-1].ljust(longest, "\0").encode("utf-32-le"))
        with _array(archive, "embeddings", "<f4", (count, width)) as member:
            shutil.copyfileobj(vectors, member)
    return count


def _array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(member, header)
    return member


def _write_parquet(embeddings: Iterable[Embedding], file: IO[bytes]) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    count, writer = 0, None
    for group in groups(embeddings, lambda item: len(item.embedding), _GROUP_VALUES, _GROUP_VALUES):
        values = np.stack([item.embedding for item in group])
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        table = pa.table({"id": [item.id for item in group], "embedding": vectors})
        writer = writer or pq.ParquetWriter(file, table.schema, use_dictionary=False)
        writer.write_table(table)
        count += len(group)
    if writer:
        writer.close()
    return count
