"""One call's work as values of known shapes: expressions, and the nodes that they define."""
