"""Labels and decisions of the relevance model."""
