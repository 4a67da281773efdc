"""A researcher's file becomes columns of numbers or labels, or an error that says where it is unclear."""

from misspec.data.files.file import DataFile, open_file

__all__ = ["DataFile", "open_file"]
