"""How each engine's server is asked, and what is particular to its answers."""

from layerproof.stages.serving.clients.client import Client, served_model
from layerproof.stages.serving.clients.sglang import SglangClient
from layerproof.stages.serving.clients.vllm import VllmClient
from layerproof.stages.serving.connection import Connection

# By the `owned_by` of /v1/models. A gateway may give its own name, and is asked as vLLM is.
CLIENTS: dict[str | None, type[Client]] = {"vllm": VllmClient, "sglang": SglangClient}


def client_for(connection: Connection, model: str | None) -> Client:
    card = served_model(connection, model)
    return CLIENTS.get(card.owned_by, VllmClient)(connection, card)
