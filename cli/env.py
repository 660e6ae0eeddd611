"""`pulse env`."""

import shlex

from ..models.hub import registry_file
from ..tasks.orchestration.environment import Endpoint
from ..utils.pid_lock import get_hub_pid
from .common import JsonFlag, open_runtime, print_json


def env(*, json: JsonFlag = False) -> None:
    """Print the API's address and login as shell exports: `eval "$(pulse env)"`.

    After that, `prefect deployment ls` works, and so does
    `curl -u "$PREFECT_API_AUTH_STRING" "$PREFECT_API_URL/hello"`. The UI asks for the same login.
    With a hub, so does `curl --oauth2-bearer "$PULSE_HUB_TOKEN" "$PULSE_HUB_URL/status"`.
    """
    runtime = open_runtime()
    exports = Endpoint.from_environment(runtime.home, runtime.config).environment
    if runtime.home.registry or get_hub_pid(runtime.home):
        registry = registry_file.load_registry(runtime.home)
        token = registry_file.get_api_token(runtime.home, registry)
        exports |= {"PULSE_HUB_URL": registry.api_url, "PULSE_HUB_TOKEN": token}
    if json:
        print_json([exports])
    else:
        for name, value in exports.items():
            print(f"export {name}={shlex.quote(value)}")
