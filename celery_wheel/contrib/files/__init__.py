"""Schedule files in YAML, TOML and JSON."""

from celery_wheel.contrib.files.document import FORMATS, Format, format_of
from celery_wheel.contrib.files.problems import FileError
from celery_wheel.contrib.files.reading import LARGEST_FILE_BYTES, Contents, read_file
from celery_wheel.contrib.files.writing import file_entry, write_file

__all__ = [
    "FORMATS",
    "LARGEST_FILE_BYTES",
    "Contents",
    "FileError",
    "Format",
    "file_entry",
    "format_of",
    "read_file",
    "write_file",
]
