"""graphpickle.compile. It stands after the pipelines, which move a program to the device that it is compiled for."""
