"""The processes around the flows: Prefect servers, workers and the webhook receiver."""
