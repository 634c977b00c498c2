"""The steps from a dataset's files to shaped rows: read, `where`, the builder, and the layout of the columns."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from snaketune.config.datasets import Dataset
from snaketune.data import sources
from snaketune.data.builders import Builder
from snaketune.data.columns import ColumnLayout
from snaketune.data.formats.source_file import Note
from snaketune.data.image_rows import RowImages
from snaketune.data.images.content import images_of
from snaketune.data.images.files import ImageFolder
from snaketune.data.records import Record, Row, cell, each
from snaketune.data.sources.where import RowFilter
from snaketune.errors import BadRow


class Pipeline:
    """One dataset's steps, for the dataset stage and for `predict`, which must build the same prompts."""

    def __init__(self, name: str, dataset: Dataset, builder: Builder | None, images: ImageFolder | None = None) -> None:
        self.dataset, self.builder = dataset, builder
        others = [column for part, column in dataset.columns.items() if part != "images"]
        self.images = RowImages(dataset.columns.get("images"), [*dataset.ignore, *others], images)
        self.layout, self.where = ColumnLayout(dataset.columns), RowFilter(name, dataset.where)
        self.rows_read = 0
        """The source's rows that `shaped` was given."""
        self.rows_dropped = 0
        """Those of which the builder made nothing, without saying why."""

    def read(self, files: list[sources.File], note: Note) -> Iterator[Record]:
        """Yield the source's own rows that `where` keeps."""
        self.images.sources |= sources.local_paths(files)
        return self.where.apply(sources.read(files, self.dataset, self._is_header, note))

    def _is_header(self, cells: list[str]) -> bool:
        return self.layout.is_header(cells) or self.images.is_header(cells, self.layout)

    def shaped(
        self, records: Iterable[Record], complete: Callable[[Row, str], Row] = lambda row, place: row
    ) -> Iterator[Record]:
        """Yield the shaped rows that the source's rows become, each with its `group_by` column.

        A builder that takes shaped rows gets them through `complete`, which adds the dataset's `system` and `tools`.
        """
        source_row: Row = {}
        made = 0

        def counted() -> Iterator[Record]:
            nonlocal source_row
            in_step = not (self.builder and self.builder.reads_ahead)
            for record in records:
                self.rows_read += 1
                source_row, made_before = record.row if in_step else {}, made
                yield record
                self.rows_dropped += in_step and made == made_before

        for record in self._built(counted(), complete):
            made += 1
            if (column := self.dataset.split.group_by) and cell(record.row, column) is None:
                renamed = cell(record.row, f"source_{column}") if self.dataset.environment else None
                if (group := cell(source_row, column) if renamed is None else renamed) is not None:
                    record.row[column] = group
            yield record

    def _built(self, records: Iterable[Record], complete: Callable[[Row, str], Row]) -> Iterator[Record]:
        builder, options = self.builder, self.dataset.options
        if builder is None:
            return self._reshaped(records, self.layout)
        if not builder.takes_shaped_rows:
            return self._reshaped(builder.build(records, **options), self.layout)
        unshaped_with = "" if self.dataset.columns else builder.unshaped_with

        def inputs() -> Iterator[Record]:
            for record in records:
                if unshaped_with and cell(record.row, unshaped_with) is not None:
                    yield record
                    continue
                (record,) = self._reshaped([record], self.layout)
                if not record.fault and images_of(record.row):
                    record = record._replace(fault=BadRow("the builder reads text alone, and the row has an image"))
                yield record if record.fault else Record(record.place, complete(record.row, record.place))

        return self._reshaped(builder.build(inputs(), **options), ColumnLayout({}))

    def _reshaped(self, records: Iterable[Record], layout: ColumnLayout) -> Iterator[Record]:
        for record in records:
            yield from each([record], partial(self._shaped_row, record.place, layout))

    def _shaped_row(self, place: str, layout: ColumnLayout, row: Row) -> list[Row]:
        shaped = self.images.reshaped(row, place, layout, self.dataset.split.group_by)
        if self.dataset.environment and images_of(shaped):
            raise BadRow("an environment's episode cannot show an image", detail="list its column in `ignore:`")
        return [shaped]
