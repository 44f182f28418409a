"""Standing between a frame and Dynamo: recording its trace, and replacing that with stored bytecode."""
