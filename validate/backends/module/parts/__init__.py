"""Runs one block of a module by itself: to bisect a graph, and to write a script that shows a fault without zoo."""
