"""Tables outside the graph: one mapped file of equal records, every layer's rows end to end."""

import mmap
from itertools import accumulate

import numpy as np

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.bundle.manifest import TABLES_FILE
from engram_deploy.bundle.read_ahead import ReadAhead
from engram_deploy.errors import BundleError
from engram_deploy.models.hashing import Hasher
from engram_deploy.models.rotation import hadamard
from engram_deploy.models.spec import EngramSpec
from engram_deploy.options import Precision, TableType

# The two int4 codes in each byte value, low nibble first.
NIBBLES = (np.c_[np.arange(256) & 15, np.arange(256) >> 4] - 8).astype(np.float32)


def record_type(kind: Precision | TableType, width: int) -> np.dtype:
    """A row with its scale beside it, so that reading it costs one cache miss or page fault."""
    if kind in ("int8", "int4"):
        codes = ("i1", (width,)) if kind == "int8" else ("u1", (-(-width // 2),))
        return np.dtype([("values", *codes), ("scale", "<f4", (1,))])
    return np.dtype([("values", DTYPES[kind].numpy, (width,))])


class HostTables:
    def __init__(self, bundle: Bundle, spec: EngramSpec) -> None:
        path, kind = bundle.path / TABLES_FILE, bundle.manifest.options.table_type
        self._file = bundle.mapped(TABLES_FILE)
        self.hasher, self._kind, self._width = Hasher(spec), kind, spec.d_mem
        self._record = record_type(kind, spec.d_mem)
        self._rotation = bundle.manifest.options.table_rotation(spec.d_mem)
        *starts, rows = accumulate((layer.rows for layer in spec.layers.values()), initial=0)
        self._starts = np.repeat(starts, spec.heads)
        if path.stat().st_size != rows * self._record.itemsize:
            raise BundleError(f"{path} does not match the manifest. Export the bundle again.")
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_RANDOM"):  # or each row read from disk would drag in its neighbours
            pages.madvise(mmap.MADV_RANDOM)
        self._bytes = np.frombuffer(pages, np.uint8).reshape(rows, -1)
        self._ahead = ReadAhead(pages, self._bytes)

    def read_from_start(self, ids: np.ndarray, out: np.ndarray) -> None:
        """Like `read`, for `[B, T]` ids that nothing precedes."""
        self.read(self.hasher.rows_from_start(ids), out)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fills fp32 `out`, `[B, T, all heads * d_mem]`, from `[B, T, all heads]` hashed rows."""
        out = out.reshape(*rows.shape, self._width)
        records = self._file.read_by(lambda: self._records(rows + self._starts))
        records = records.view(self._record)[..., 0]
        values = records["values"]
        if self._kind == "int4":
            values = NIBBLES.take(values, axis=0).reshape(*rows.shape, -1)[..., : self._width]
            if (block := self._rotation) > 1:
                # A product for each token is too small for NumPy to start threads beside ours.
                blocks = values.reshape(*rows.shape[:2], -1, block)
                values = (blocks @ hadamard(block).T).reshape(out.shape)
        if self._kind in ("int8", "int4"):
            np.multiply(values, records["scale"], out=out)
        elif self._kind == "bf16":  # NumPy lacks it, and it is the upper half of fp32
            np.left_shift(values, 16, out=out.view(np.uint32), dtype=np.uint32)
        else:
            out[...] = values

    def prefetch(self, ids: list[int] | np.ndarray) -> None:
        """Has the disk start on the rows of `ids`, of which the first `span - 1` are history."""
        if self._ahead.is_cold:
            self._ahead.request(self.hasher.rows(np.array(ids)) + self._starts)

    def _records(self, rows: np.ndarray) -> np.ndarray:
        self._ahead.before_reading(rows)
        return self._bytes.take(rows, axis=0)


def open_host_tables(bundle: Bundle) -> HostTables | None:
    options, engram = bundle.manifest.options, bundle.manifest.model.engram
    if options.tables_on == "host" and engram:
        return HostTables(bundle, engram)
    return None
