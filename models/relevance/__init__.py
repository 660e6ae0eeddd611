"""Relevance scoring: modules with their priors, and the model that learns from labels."""
