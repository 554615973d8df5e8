"""The passes that make a pipeline, and the pipeline's side of the passes that it shares with data parallelism."""
