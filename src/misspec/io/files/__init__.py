"""A researcher's file becomes columns of numbers or labels, or an error that says where it is unclear."""

from misspec.io.files.file import DataFile
from misspec.io.files.formats import open_file
from misspec.io.files.source import NoRows

__all__ = ["DataFile", "NoRows", "open_file"]
