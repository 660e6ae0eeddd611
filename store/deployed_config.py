"""The configuration that workers run."""

from ..models.config.deployed import DeployedConfig
from .database.connection import Db
from .database.key_value import StateKey

_CONFIG, _VERSION = StateKey("deployed/edition", DeployedConfig), StateKey("deployed/at", str)


def get_deployed_config(db: Db) -> DeployedConfig | None:
    return _CONFIG.get(db)


def get_config_version(db: Db) -> str | None:
    """Return a small value that changes with each deploy, or None if nothing is deployed."""
    return _VERSION.get(db)


def save_deployed_config(db: Db, deployed: DeployedConfig) -> None:
    _CONFIG.put(db, deployed)
    _VERSION.put(db, deployed.deployed_at.isoformat())


def delete_deployed_config(db: Db) -> None:
    _CONFIG.delete(db)
    _VERSION.delete(db)
