"""Notes generated from transcripts."""
