"""What every loss shares: reading its inputs, and dividing its total."""
