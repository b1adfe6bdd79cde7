"""The runs of one validation, each made when it is first asked for, and the distances between them."""
