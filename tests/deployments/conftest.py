import pytest

from prefect_pulse.deployments import registration
from prefect_pulse.tasks.orchestration.client import open_client


@pytest.fixture
def client(prefect_api):
    """Yield a client of the session's Prefect server, and delete Pulse's deployments afterwards."""
    with open_client() as client:
        yield client
        for deployment in registration.read_deployments(client).values():
            client.delete_deployment(deployment.id)
