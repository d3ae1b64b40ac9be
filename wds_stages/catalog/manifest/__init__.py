"""One Parquet file that lists a dataset's shards, and holds its samples' keys, sizes and chosen fields."""
