"""One particle engine, and the training that feeds it."""
