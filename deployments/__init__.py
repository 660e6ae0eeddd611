"""The catalogue of deployments, and the services that run them."""
