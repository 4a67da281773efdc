"""Data that are read anew for each sum: folders of files, one very large file, or Dask partitions."""
