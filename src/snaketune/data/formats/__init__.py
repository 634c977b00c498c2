"""Reads and writes files of rows. A format is a module with `read(file: SourceFile)`, listed in `config/formats.py`."""
