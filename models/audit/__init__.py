"""The weekly audit's findings, and the rules that detect them."""
