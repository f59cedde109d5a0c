"""What sandboxes are made from, and what they mount."""
