"""Evidence about the cause of a failure, and its ranking."""
