"""What a trace depends on, as text that means the same in any process."""
