"""Many validations, each in its own process, here or on a Dask cluster."""
