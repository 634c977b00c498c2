"""Parquet files."""

from collections.abc import Iterator

from snaketune.data.formats import arrow
from snaketune.data.formats.source_file import SourceFile
from snaketune.data.records import Record, Row


def read(file: SourceFile) -> Iterator[Record]:
    import pyarrow.parquet

    def rows() -> Iterator[Row]:
        table = pyarrow.parquet.ParquetFile(file.path)
        for batch in table.iter_batches(arrow.batch_rows(file.path.stat().st_size, table.metadata.num_rows)):
            yield from batch.to_pylist()

    return arrow.records(rows(), file.name, "a Parquet file")
