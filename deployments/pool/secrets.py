"""The Secret Block that holds the secrets of a `DeployedConfig`."""

from contextlib import suppress
from typing import Any

from prefect.blocks.system import Secret
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound

from ...models.common.base import PulseError
from ...models.common.masking import register_secret
from ...models.config.deployed import LITERAL_SECRET_PREFIX

BLOCK_NAME = "pulse-secrets"


def save_secrets(secrets: dict[str, str]) -> None:
    value: Any = {"secrets": [[name, secret] for name, secret in secrets.items()]}
    block: Any = Secret(value=value)
    block.save(BLOCK_NAME, overwrite=True, _sync=True)


def load_secrets(client: SyncPrefectClient) -> dict[str, str]:
    try:
        document = client.read_block_document_by_name(BLOCK_NAME, "secret")
    except ObjectNotFound as error:
        raise PulseError(f"Prefect has no Block secret/{BLOCK_NAME}; run `pulse deploy` again") from error
    secrets: dict[str, str] = dict(document.data["value"]["secrets"])
    for name, value in secrets.items():
        # Literal secrets are registered by the objects built from them, as when read from a file.
        if not name.startswith(LITERAL_SECRET_PREFIX):
            register_secret(value)
    return secrets


def delete_secrets(client: SyncPrefectClient) -> None:
    with suppress(ObjectNotFound):
        client.delete_block_document(client.read_block_document_by_name(BLOCK_NAME, "secret").id)
