"""What the command does with payload files, beyond loading and saving them."""
