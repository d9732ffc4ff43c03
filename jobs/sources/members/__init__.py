"""Read one image of an archive: a member of a tar or zip file, a row of a Parquet file, or a frame of a video."""
