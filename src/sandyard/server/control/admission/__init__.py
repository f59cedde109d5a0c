"""Whether a request may go ahead, and where: pure decisions."""
