"""What the coordinator and the workers exchange, and how they are deployed. It knows nothing of Prefect but names."""
