"""Reading the state of torch, and of the objects in a program, without changing it."""
