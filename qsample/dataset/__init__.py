"""`qsample dataset`: a corpus sampled from a model, as Parquet shards (see docs/guide/dataset.md)."""
