"""A runtime against its own graph, node by node, and the search for the nodes that are to blame."""
