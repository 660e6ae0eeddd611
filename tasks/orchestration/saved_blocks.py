"""`block = "slack-channel/ops"`: a Block that is saved in Prefect instead of written in `pulse.toml`."""

import re
from typing import cast

from prefect.blocks.core import Block
from prefect.exceptions import ObjectNotFound
from pydantic import BaseModel, ValidationError

from ...blocks import list_block_classes
from ...models.common.base import PulseError
from ...models.common.config_errors import ConfigError, format_suggestion
from ...models.common.home import Home
from ...models.config.settings import Config, Table
from .client import format_api_error, open_client, use_endpoint
from .environment import Endpoint


def parse_block_reference(
    base_class: type[BaseModel], table: Table, key_path: str
) -> tuple[type[Block], str]:
    """Return the class and name of the Block that `table` refers to. It makes no request."""
    if extra_keys := [key for key in table if key != "block"]:
        raise ConfigError(f"{key_path}.{extra_keys[0]}: not allowed with `block`; set it in the saved Block")
    classes = {cls.get_block_type_slug(): cls for cls in list_block_classes() if issubclass(cls, base_class)}
    reference = re.fullmatch(r"([a-z0-9-]+)/([a-z0-9-]+)", str(table["block"]).strip().lower())
    if not reference:
        raise ConfigError(f'{key_path}.block: expected TYPE/NAME, such as "{next(iter(classes))}/main"')
    slug, name = reference.groups()
    if slug not in classes:
        raise ConfigError(f"{key_path}.block: invalid Block type {slug!r}{format_suggestion(slug, classes)}")
    return classes[slug], name


def load_block[B: BaseModel](
    home: Home, config: Config, base_class: type[B], table: Table, key_path: str
) -> B:
    """Load a saved Block. Raise `ConfigError` for an invalid reference, `PulseError` if loading fails."""
    block_class, name = parse_block_reference(base_class, table, key_path)
    slug, endpoint = block_class.get_block_type_slug(), Endpoint.from_environment(home, config)
    try:
        with use_endpoint(endpoint), open_client() as client:
            document = client.read_block_document_by_name(name, slug)
    except ObjectNotFound as error:
        cause = f"Prefect at {endpoint.ui_url} has no Block {slug}/{name}"
        raise PulseError(f"{key_path}.block: {cause}") from error
    except Exception as error:
        cause = f"failed to load {slug}/{name} from Prefect at {endpoint.ui_url}: {format_api_error(error)}"
        raise PulseError(f"{key_path}.block: {cause}") from error
    try:
        return cast(B, block_class.model_validate(document.data))
    except ValidationError as error:
        # Pydantic's own message quotes the input, which contains the Block's secrets.
        details = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise PulseError(f"{key_path}.block: the saved Block {slug}/{name} is not valid: {details}") from None
