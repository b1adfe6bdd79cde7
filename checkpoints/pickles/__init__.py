"""Finding the weights in a pickle without running it."""
