"""From a worker's tokens to text and statistics."""
