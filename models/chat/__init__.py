"""Commands and questions received through chat."""
