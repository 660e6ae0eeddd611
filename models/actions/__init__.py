"""Actions: fixed commands that run after a person approves them."""
