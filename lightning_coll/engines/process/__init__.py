"""What a strategy changes in each rank's process, and puts back."""
