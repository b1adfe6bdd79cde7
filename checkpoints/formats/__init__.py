"""One module per file format. `zoo.checkpoints.table` says which reads what."""
