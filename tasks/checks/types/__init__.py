"""One module for each check type. Its `CHECK` is the class."""
